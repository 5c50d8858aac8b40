"""Ties sites that look alike, so that a deep model is searched as if it had few layers."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from autopar.program.sites import Sites


def tie(sites: Sites, signatures: Sequence[Hashable], rounds: int) -> list[int]:
    """A class per site, by colour refinement: each round tells apart sites whose neighbours differ."""
    colours = _number(signatures)
    around: list[list[tuple[int, int, int]]] = [[] for _ in colours]
    for link in sites.links:
        around[link.source.site].append((link.source.position, link.target.position, link.target.site))
        around[link.target.site].append((link.target.position, link.source.position, link.source.site))
    for _ in range(rounds):
        colours = _number(
            (colour, frozenset([(mine, theirs, colours[other]) for mine, theirs, other in near]))
            for colour, near in zip(colours, around, strict=True)
        )
    return colours


def _number(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
