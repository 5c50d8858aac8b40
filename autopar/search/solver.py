"""Improves a plan by solving exactly for one mesh axis at a time, with the others held still."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations, permutations
from typing import NamedTuple

from autopar.mesh.layout import Axes
from autopar.program.assignment import Assignment
from autopar.program.strategies import Strategy
from autopar.search.elimination import Eliminator
from autopar.search.problem import Menu, Prices, Problem

_MAX_SWEEPS = 4
_NOTICEABLE = 1e-9  # a relative gain below this is rounding


class Solution(NamedTuple):
    objective: float  # seconds, plus the price of memory
    strategies: list[Strategy]  # per class
    nesting: Axes  # the order in which axes that share a dimension nest


class Solver:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        shape = problem.timing.mesh.shape
        self.axes = tuple(axis for axis, size in enumerate(shape) if size > 1)
        self._classes = range(len(problem.leaders))
        sizes = [len(problem.space(c).open_slots) + 1 for c in self._classes]
        # A class with a single strategy, or one tied to itself, adds to one variable's costs and joins nothing.
        self._joint = [i for i, (a, b) in enumerate(problem.pairs) if a != b and sizes[a] > 1 and sizes[b] > 1]
        self._single = sorted(set(range(len(problem.pairs))) - set(self._joint))
        self._sizes = sizes
        self.eliminator = Eliminator(sizes, [problem.pairs[i] for i in self._joint])
        self._offers: dict[object, Menu] = {}

    def search(self, prices: Prices, hints: Sequence[Assignment] = ()) -> Solution:
        """The best of several descents, since one axis at a time can stick in a local optimum."""
        tied = self.problem.tied_prices(prices)
        found = [self._descend(start, first, tied) for start, first in self._starts(hints)]
        return self._polish(min(found, key=lambda solution: solution.objective), tied)

    def improve(self, start: Solution, prices: Prices) -> Solution:
        tied = self.problem.tied_prices(prices)
        return self._polish(self._descend(start._replace(objective=float("inf")), [], tied), tied)

    def _starts(self, hints: Sequence[Assignment]) -> Iterator[tuple[Solution, list[Axes]]]:
        whole = [self.problem.space(c).base for c in self._classes]
        for nesting in self._nestings():
            yield Solution(float("inf"), whole, nesting), []
        if len(self.axes) > 1:
            yield Solution(float("inf"), whole, self.axes), [self.axes]
        for hint in hints:
            yield Solution(float("inf"), [hint.strategies[site] for site in self.problem.leaders], self.axes), []

    def _nestings(self) -> list[Axes]:
        if len(self.axes) <= 3:
            orders = list(permutations(self.axes))
        else:
            orders = [self.axes[i:] + self.axes[:i] for i in range(len(self.axes))] + [self.axes[::-1]]
        if any(self.problem.space(c).pinned_axes for c in self._classes):
            return orders
        # Orders that only exchange axes of one size and speed give mirror images of one plan.
        timing = self.problem.timing
        return list({tuple(map(timing.axis_signature, order)): order for order in orders[::-1]}.values())[::-1]

    def _descend(self, solution: Solution, first: list[Axes], prices: dict[tuple[int, int], float]) -> Solution:
        for axes in first:
            solution = self._step(solution, axes, prices)
        moves = [(axis,) for axis in solution.nesting] or [()]
        settled = 0
        for axes in moves * _MAX_SWEEPS:
            better = self._step(solution, axes, prices)
            settled = 1 if better.objective < solution.objective else settled + 1
            solution = better
            if settled == len(moves):
                break
        return solution

    def _polish(self, solution: Solution, prices: dict[tuple[int, int], float]) -> Solution:
        """Moves axes together, which one at a time may pass through a worse plan."""
        for axes in dict.fromkeys([*combinations(self.axes, 2), self.axes] if len(self.axes) > 1 else []):
            better = self._step(solution, axes, prices)
            if better.objective < solution.objective:
                solution = self._descend(better, [], prices)
        return solution

    def _step(self, solution: Solution, axes: Axes, prices: dict[tuple[int, int], float]) -> Solution:
        menus = [self._offer(c, strategy, axes, solution.nesting) for c, strategy in enumerate(solution.strategies)]
        unary, binary = self.problem.tables(menus, prices)
        for i in self._single:
            a, b = self.problem.pairs[i]
            if a == b:
                unary[a] += binary[i].diagonal()
            elif self._sizes[b] == 1:
                unary[a] += binary[i][:, 0]
            else:
                unary[b] += binary[i][0]
        joint = [binary[i] for i in self._joint]
        choices = self.eliminator.solve(unary, joint)
        pairs = [self.problem.pairs[i] for i in self._joint]

        def objective(picks: Sequence[int]) -> float:
            alone = sum([costs.item(pick) for costs, pick in zip(unary, picks, strict=True)])
            return float(alone + sum([t.item(picks[a], picks[b]) for t, (a, b) in zip(joint, pairs, strict=True)]))

        before = objective([0] * len(menus)) if solution.objective == float("inf") else solution.objective
        after = objective(choices)
        if after >= before * (1 - _NOTICEABLE):
            return solution._replace(objective=before)
        return Solution(after, [menu.strategies[i] for menu, i in zip(menus, choices, strict=True)], solution.nesting)

    def _offer(self, c: int, strategy: Strategy, axes: Axes, nesting: Axes) -> Menu:
        key = (self.problem.kinds[c], strategy, axes, nesting)
        menu = self._offers.get(key)
        if menu is None:
            strategies = tuple(self.problem.space(c).variations(strategy, axes, nesting))
            menu = self._offers[key] = self.problem.menu(c, strategies)
        return menu
