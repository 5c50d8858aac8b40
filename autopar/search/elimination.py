"""Minimises a sum of one- and two-variable cost tables by eliminating one variable at a time."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MAX_TABLE = 300_000  # entries; a bucket that would be larger is solved in parts, and so approximately

_Index = tuple[slice | None, ...]


class _Part(NamedTuple):
    """Tables that are added up, and then minimised over their first variable."""

    tables: list[tuple[int, _Index]]  # each with the index that lines it up with the others
    rest: tuple[int, ...]  # the other variables
    result: int


class Eliminator:
    """The order of work for one graph of variables, which is then reused for many sets of tables."""

    def __init__(self, sizes: Sequence[int], pairs: Sequence[tuple[int, int]]) -> None:
        """`sizes` bound the number of choices of each variable."""
        self.order = _elimination_order(sizes, pairs)
        rank = {variable: i for i, variable in enumerate(self.order)}
        self.flipped = [rank[a] > rank[b] for a, b in pairs]
        # Every table keeps its variables in the order of elimination, so that none is ever transposed again.
        scopes: list[tuple[int, ...]] = [(variable,) for variable in range(len(sizes))]
        scopes += [(b, a) if flip else (a, b) for (a, b), flip in zip(pairs, self.flipped, strict=True)]
        waiting: list[list[int]] = [[] for _ in sizes]
        for table, scope in enumerate(scopes):
            waiting[scope[0]].append(table)
        self.buckets: list[list[_Part]] = []
        for variable in self.order:
            parts = []
            for tables, members in _partition(waiting[variable], scopes, sizes):
                scope = tuple(sorted(members, key=rank.__getitem__))
                lined_up = [(t, tuple(slice(None) if v in scopes[t] else None for v in scope)) for t in tables]
                parts.append(_Part(lined_up, scope[1:], len(scopes)))
                if len(scope) > 1:
                    waiting[scope[1]].append(len(scopes))
                scopes.append(scope[1:])
            self.buckets.append(parts)
        self.is_exact = all(len(parts) == 1 for parts in self.buckets)

    def solve(self, unary: Sequence[np.ndarray], binary: Sequence[np.ndarray]) -> list[int]:
        """The choice of each variable. Among equals, the earlier choice wins."""
        tables = [*unary, *(table.T if flip else table for table, flip in zip(binary, self.flipped, strict=True))]
        totals = []
        for parts in self.buckets:
            sums = []
            for part in parts:
                total = None
                for table, index in part.tables:
                    total = tables[table][index] if total is None else total + tables[table][index]
                sums.append(total)
            if len(sums) > 1:
                sums = _agree(sums)
            tables += [np.minimum.reduce(total) for total in sums]
            totals.append(sums)
        choices = [0] * len(unary)
        for variable, parts, sums in zip(self.order[::-1], self.buckets[::-1], totals[::-1], strict=True):
            costs = None
            for part, total in zip(parts, sums, strict=True):
                column = total[(slice(None), *[choices[other] for other in part.rest])]
                costs = column if costs is None else costs + column
            choices[variable] = int(costs.argmin())
        return choices


def _agree(sums: list[np.ndarray]) -> list[np.ndarray]:
    """Shifts cost between the parts of a bucket until each rates the variable's choices alike; the total is kept."""
    views = [total.min(axis=tuple(range(1, total.ndim)), keepdims=True) for total in sums]
    mean = sum(view.ravel() for view in views) / len(views)
    return [total - view + np.reshape(mean, view.shape) for total, view in zip(sums, views, strict=True)]


def _partition(
    tables: Sequence[int], scopes: Sequence[tuple[int, ...]], sizes: Sequence[int]
) -> list[tuple[list[int], set[int]]]:
    parts: list[tuple[list[int], set[int]]] = []
    for table in sorted(tables, key=lambda t: -len(scopes[t])):
        for members, variables in parts:
            joined = variables.union(scopes[table])
            if joined == variables or math.prod(sizes[v] for v in joined) <= _MAX_TABLE:
                members.insert(0, table)  # small tables are added first
                variables |= joined
                break
        else:
            parts.append(([table], set(scopes[table])))
    return parts


def _elimination_order(sizes: Sequence[int], pairs: Sequence[tuple[int, int]]) -> list[int]:
    """Greedy: next is the variable whose removal joins the fewest choices that were not joined before."""
    neighbours: list[set[int]] = [set() for _ in sizes]
    for a, b in pairs:
        neighbours[a].add(b)
        neighbours[b].add(a)

    def score(variable: int) -> tuple[int, int, int]:
        near = neighbours[variable]
        if len(near) <= 2:
            return 0, len(near), variable
        if len(near) > 24:
            return 1 << 30, len(near), variable  # not worth counting: it will go last anyway
        fill = sum(sizes[a] * sum(sizes[b] for b in near - neighbours[a] if b != a) for a in near)
        return fill, len(near), variable

    scores = {variable: score(variable) for variable in range(len(sizes))}
    heap = sorted(scores.values())
    order = []
    while heap:
        entry = heapq.heappop(heap)
        variable = entry[2]
        if scores.get(variable) != entry:
            continue
        del scores[variable]
        order.append(variable)
        near = neighbours[variable]
        for other in near:
            neighbours[other].discard(variable)
            if len(near) <= 24:
                neighbours[other] |= near - {other}
        for other in near:
            scores[other] = score(other)
            heapq.heappush(heap, scores[other])
    return order
