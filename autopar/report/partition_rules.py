"""Specs by path, folded into few regular expressions."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from jax.sharding import PartitionSpec

from autopar.errors import PlanError

_NUMBER = re.compile(r"(\d+)")


def partition_rules(paths: Sequence[str], specs: Sequence[PartitionSpec]) -> dict[str, PartitionSpec]:
    """Paths that differ only in numbers share a pattern. The exceptions among them come first, spelled out."""
    known: dict[str, PartitionSpec] = {}
    families: dict[tuple[str, ...], dict[PartitionSpec, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path, spec in zip(paths, specs, strict=True):
        if known.setdefault(path, spec) != spec:
            raise PlanError(f"two leaves with different specs have the path {path!r}; use in_specs, or rename a key")
        families[tuple(_NUMBER.split(path)[::2])][spec].append(path)
    rules: dict[str, PartitionSpec] = {}
    for family in families.values():
        *exceptions, usual = sorted(family, key=lambda spec: len(family[spec]))
        rules |= {f"^{re.escape(path)}$": spec for spec in exceptions for path in family[spec]}
        columns = zip(*map(_NUMBER.split, family[usual]), strict=True)
        pattern = "".join(re.escape(column[0]) if len(set(column)) == 1 else r"\d+" for column in columns)
        rules[f"^{pattern}$"] = usual
    return rules
