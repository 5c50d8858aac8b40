"""Folds the leaves of repeated layers, and of trees that mirror one another, into few rows."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_NUMBER = re.compile(r"\d+")


class Group(NamedTuple):
    label: str
    members: list[int]
    mirrors: str | None = None  # the tree whose leaves these repeat, detail for detail


def fold(paths: Sequence[str], details: Sequence[Hashable]) -> list[Group]:
    """Groups leaves whose details agree and whose paths differ only in numbers, in order of first appearance."""
    mirrored = _mirrors(paths, details)
    covered = {member for group in mirrored for member in group.members}
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for i, path in enumerate(paths):
        if i not in covered:
            alike[tuple(_NUMBER.split(path)), details[i]].append(i)
    groups = [Group(_label([paths[i] for i in members]), members) for members in alike.values()]
    return sorted(groups + mirrored, key=lambda group: group.members[0])


def _mirrors(paths: Sequence[str], details: Sequence[Hashable]) -> list[Group]:
    """Finds copies of the first argument inside the others, as optimizer moments are."""
    root = paths[0].partition("/")[0] if paths else ""
    model = [(path[len(root) :], details[i]) for i, path in enumerate(paths) if path.startswith(root + "/")]
    groups = []
    for start in range(len(model), len(paths) - len(model) + 1) if len(model) > 1 else ():
        prefix = paths[start].removesuffix(model[0][0])
        if all((paths[i], details[i]) == (prefix + tail, detail) for i, (tail, detail) in enumerate(model, start)):
            groups.append(Group(prefix + "/*", list(range(start, start + len(model))), root))
    return groups


def _label(paths: Sequence[str]) -> str:
    columns = zip(*(_NUMBER.findall(path) for path in paths), strict=True)
    return _NUMBER.sub(lambda _: _numbers(next(columns)), paths[0])


def _numbers(texts: Sequence[str]) -> str:
    numbers = sorted({int(text) for text in texts})
    if len(numbers) == 1:
        return texts[0]
    starts = [n for i, n in enumerate(numbers) if i == 0 or numbers[i - 1] != n - 1]
    ends = [n for i, n in enumerate(numbers) if i == len(numbers) - 1 or numbers[i + 1] != n + 1]
    return "{" + ",".join(str(a) if a == b else f"{a}..{b}" for a, b in zip(starts, ends, strict=True)) + "}"
