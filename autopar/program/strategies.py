"""The ways to run one op on a mesh, and the layouts that each implies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from autopar.graph.rules.base import Dims, Rule
from autopar.mesh.layout import Axes, Layout, Shape, ways
from autopar.mesh.pins import Pin

# The mesh axes in each slot. The slots are the rule's factors, then its linear groups (which pass a pending sum on).
Strategy = tuple[Axes, ...]


def layouts(rule: Rule, strategy: Strategy) -> tuple[Layout, ...]:
    """The layouts of the operands, then of the results."""
    carried = strategy[len(rule.sizes) :]
    summed = reduced_axes(rule, strategy) if rule.combine == "sum" else ()

    def layout(dims: Dims, pending: Axes) -> Layout:
        return Layout(tuple(sum((strategy[f] for f in factors), ()) for factors in dims), tuple(sorted(pending)))

    def incoming(operand: int) -> Axes:
        pending = sum((axes for group, axes in zip(rule.linear, carried, strict=True) if operand in group), ())
        return pending + summed if operand == rule.accumulator else pending

    operands = [layout(dims, incoming(i)) for i, dims in enumerate(rule.operands)]
    return (*operands, *(layout(dims, sum(carried, summed)) for dims in rule.results))


def reduced_axes(rule: Rule, strategy: Strategy) -> Axes:
    return tuple(sorted(axis for factor in rule.reduced for axis in strategy[factor]))


def work_axes(rule: Rule, strategy: Strategy) -> Axes:
    """The axes along which devices share the op's work rather than repeat it."""
    return sum(strategy[: len(rule.sizes)], ())


class Space:
    """The valid strategies of a rule on a mesh, given its pins and the groups that a pending sum can reach."""

    def __init__(self, rule: Rule, mesh_shape: Shape, pin: Pin | None, reachable: Sequence[bool]) -> None:
        self.rule, self.mesh_shape = rule, mesh_shape
        self.pin = pin or (None,) * len(rule.sizes)
        self.base: Strategy = tuple(axes or () for axes in self.pin) + ((),) * len(rule.linear)
        self.pinned_axes = sum(self.base, ())
        divisible = [any(n > 1 and size % n == 0 for n in mesh_shape) for size in rule.sizes]
        self.open_slots = [factor for factor, axes in enumerate(self.pin) if axes is None and divisible[factor]]
        self.open_slots += [len(rule.sizes) + group for group, flag in enumerate(reachable) if flag]
        self._nested = {
            (outer, inner)
            for dims in (*rule.operands, *rule.results)
            for factors in dims
            for i, inner in enumerate(factors)
            for outer in factors[:i]
            if self.pin[inner] is None
        }
        self._variations: dict[tuple[Strategy, Axes, Axes], tuple[Strategy, ...]] = {}
        self._layouts: dict[Strategy, tuple[Layout, ...]] = {}

    def layouts(self, strategy: Strategy) -> tuple[Layout, ...]:
        if strategy not in self._layouts:
            self._layouts[strategy] = layouts(self.rule, strategy)
        return self._layouts[strategy]

    def is_valid(self, strategy: Strategy) -> bool:
        counts = [ways(axes, self.mesh_shape) for axes in strategy]
        if any(size % count for size, count in zip(self.rule.sizes, counts, strict=False)):
            return False
        # Within a dimension, blocks of an inner factor are contiguous only once the outer one is cut to single rows.
        return all(counts[inner] == 1 or counts[outer] == self.rule.sizes[outer] for outer, inner in self._nested)

    def variations(self, strategy: Strategy, axes: Axes, nesting: Axes) -> tuple[Strategy, ...]:
        """`strategy` itself, then every valid way to use `axes` (together) otherwise.

        `nesting` lists all mesh axes from the outermost in, for slots that get several.
        """
        key = (strategy, axes, nesting)
        if key not in self._variations:
            self._variations[key] = self._vary(*key)
        return self._variations[key]

    def _vary(self, strategy: Strategy, axes: Axes, nesting: Axes) -> tuple[Strategy, ...]:
        axes = tuple(axis for axis in axes if axis not in self.pinned_axes)
        rest = tuple(tuple(axis for axis in slot if axis not in axes) for slot in strategy)
        candidates = [rest]
        for slot in self.open_slots if axes else ():
            key = nesting.index if slot < len(self.rule.sizes) else None
            candidates.append((*rest[:slot], tuple(sorted(rest[slot] + axes, key=key)), *rest[slot + 1 :]))
        return tuple(dict.fromkeys([strategy, *filter(self.is_valid, candidates)]))

    def __iter__(self) -> Iterator[Strategy]:
        """Every valid strategy whose axes nest in mesh order."""
        strategies = [self.base]
        for axis, size in enumerate(self.mesh_shape):
            if size > 1 and axis not in self.pinned_axes:
                strategies += [
                    (*known[:slot], (*known[slot], axis), *known[slot + 1 :])
                    for known in strategies
                    for slot in self.open_slots
                ]
        return filter(self.is_valid, strategies)
