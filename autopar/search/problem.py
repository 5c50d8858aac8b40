"""The search as numbers: a variable per class of tied sites, and cost tables for the choices at hand."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autopar.cost.timing import Timing
from autopar.graph.ir import Value
from autopar.mesh.layout import Layout
from autopar.program.assignment import Assignment
from autopar.program.sites import Port, Sites
from autopar.program.steps import block_bytes
from autopar.program.strategies import Space, Strategy
from autopar.search.site_cost import signature, site_seconds
from autopar.search.tying import tie

# Seconds that one byte at a port is worth. They steer the search towards plans that fit in memory.
Prices = Mapping[Port, float]


class Menu(NamedTuple):
    """The strategies on offer to a class. Its first is the one in use."""

    strategies: Sequence[Strategy]
    columns: list[int]  # per position, the number of its list of layouts
    seconds: np.ndarray
    nbytes: np.ndarray  # [position, strategy]


class _Edge(NamedTuple):
    array: int  # index into `Problem._arrays`
    source: int
    source_position: int
    target: int
    target_position: int


class Problem:
    def __init__(self, sites: Sites, spaces: Sequence[Space], timing: Timing, tying_rounds: int | None) -> None:
        """With `tying_rounds=None`, every site decides for itself."""
        self.sites, self.spaces, self.timing = sites, spaces, timing
        numbers: dict[object, int] = {}
        kinds = [numbers.setdefault(signature(s, spaces[s.index], timing), len(numbers)) for s in sites.sites]
        colours = [(kind, s.repeats, s.op and s.op.phase) for kind, s in zip(kinds, sites.sites, strict=True)]
        self.class_of = list(range(len(kinds))) if tying_rounds is None else tie(sites, colours, tying_rounds)
        self.leaders = list({c: site for site, c in reversed(list(enumerate(self.class_of)))}.values())
        self.leaders.sort()
        self.kinds = [kinds[leader] for leader in self.leaders]
        self.runs = [0] * len(self.leaders)
        for site, c in zip(sites.sites, self.class_of, strict=True):
            self.runs[c] += site.repeats
        self._arrays: list[Value] = []
        self._edges = self._tied_edges()
        self.pairs = list(self._edges)
        self._menus: dict[object, Menu] = {}
        self._column_numbers: dict[tuple[Layout, ...], int] = {}
        self._columns: list[tuple[Layout, ...]] = []
        self._tables: dict[tuple[int, int, int], np.ndarray] = {}

    def _tied_edges(self) -> dict[tuple[int, int], list[tuple[_Edge, int]]]:
        numbers: dict[object, int] = {}
        weights: Counter[_Edge] = Counter()
        for value, source, target, repeats in self.sites.links:
            array = numbers.setdefault((value.shape, value.nbytes), len(numbers))
            if array == len(self._arrays):
                self._arrays.append(value)
            ends = self.class_of[source.site], source.position, self.class_of[target.site], target.position
            weights[_Edge(array, *ends)] += repeats
        edges = defaultdict(list)
        for edge, weight in weights.items():
            edges[min(edge.source, edge.target), max(edge.source, edge.target)].append((edge, weight))
        return edges

    def space(self, c: int) -> Space:
        return self.spaces[self.leaders[c]]

    def menu(self, c: int, strategies: tuple[Strategy, ...]) -> Menu:
        key = (self.kinds[c], strategies)
        if key not in self._menus:
            site, space = self.sites.sites[self.leaders[c]], self.space(c)
            columns = list(zip(*map(space.layouts, strategies), strict=True))
            sizes = zip(site.values, columns, strict=True)
            self._menus[key] = Menu(
                strategies,
                [self._number(column) for column in columns],
                np.array([site_seconds(site, space, strategy, self.timing) for strategy in strategies]),
                np.array([[block_bytes(v, layout, space.mesh_shape) for layout in c] for v, c in sizes], float),
            )
        return self._menus[key]

    def _number(self, column: tuple[Layout, ...]) -> int:
        if column not in self._column_numbers:
            self._column_numbers[column] = len(self._columns)
            self._columns.append(column)
        return self._column_numbers[column]

    def tied_prices(self, prices: Prices) -> dict[tuple[int, int], float]:
        tied: dict[tuple[int, int], float] = defaultdict(float)
        for (site, position), price in prices.items():
            tied[self.class_of[site], position] += price
        return tied

    def tables(
        self, menus: Sequence[Menu], tied_prices: Mapping[tuple[int, int], float]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The cost of each class's choices, and a table for each of `pairs`. A class may be paired with itself."""
        unary = [menu.seconds * runs for menu, runs in zip(menus, self.runs, strict=True)]
        for (c, position), price in tied_prices.items():
            unary[c] += price * menus[c].nbytes[position]
        binary = []
        for (low, _), edges in self._edges.items():
            total = None
            for (array, source, source_position, target, target_position), weight in edges:
                key = (array, menus[source].columns[source_position], menus[target].columns[target_position])
                table = self._tables.get(key)
                if table is None:
                    table = self._tables[key] = self._reshard_table(*key)
                table = table * weight if source == low else table.T * weight
                total = table if total is None else total + table
            binary.append(total)
        return unary, binary

    def _reshard_table(self, array: int, sources: int, targets: int) -> np.ndarray:
        value, route = self._arrays[array], self.timing.priced_route
        return np.array([[route(value, a, b)[0] for b in self._columns[targets]] for a in self._columns[sources]])

    def assignment(self, strategies: Sequence[Strategy]) -> Assignment:
        return Assignment(self.sites, self.spaces, [strategies[c] for c in self.class_of])
