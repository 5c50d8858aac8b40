"""The route between two layouts that needs the least memory, for moving arrays that are already live."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import count

from autopar.mesh.layout import Layout, Shape, replicated, ways
from autopar.mesh.routes import Move, MoveKind, Route, cheapest_route, wire_bytes

_OVER_THE_BOUND = 1e9


@lru_cache(maxsize=4096)
def least_peak_route(shape: Shape, mesh_shape: Shape, source: Layout, target: Layout) -> Route:
    """Sends the least among the routes whose largest step is least. Neither layout has a pending sum."""

    def share(layout: Layout) -> float:
        return 1 / ways(layout.split_axes, mesh_shape)

    def sent(move: Move) -> float:
        return wire_bytes(move.kind, ways(move.axes, mesh_shape), share(move.before))

    bound = max(share(source), share(target))
    total, route = cheapest_route(
        shape, mesh_shape, source, target, lambda move: sent(move) + _OVER_THE_BOUND * (share(move.after) > bound)
    )
    if total < _OVER_THE_BOUND:
        return route
    alike: dict[Shape, list[Layout]] = defaultdict(list)
    for layout in _all_layouts(shape, mesh_shape):
        alike[layout.local_shape(shape, mesh_shape)].append(layout)
    order = count()
    queue: list[tuple[float, float, int, Layout, Route]] = [(bound, 0.0, next(order), source, ())]
    least_sent: dict[Layout, float] = {}
    while True:
        peak, total, _, layout, route = heapq.heappop(queue)
        if layout == target:
            return route
        if total < least_sent.get(layout, math.inf):
            least_sent[layout] = total
            for move in _moves(layout, shape, mesh_shape, alike[layout.local_shape(shape, mesh_shape)]):
                entry = (max(peak, share(move.after)), total + sent(move), next(order), move.after, (*route, move))
                heapq.heappush(queue, entry)


def _appended(layout: Layout, axis: int, shape: Shape, mesh_shape: Shape) -> Iterator[Layout]:
    for dim, axes in enumerate(layout.dims):
        if shape[dim] % ways((*axes, axis), mesh_shape) == 0:
            yield Layout((*layout.dims[:dim], (*axes, axis), *layout.dims[dim + 1 :]))


def _slices(layout: Layout, shape: Shape, mesh_shape: Shape) -> Iterator[Move]:
    for axis, size in enumerate(mesh_shape):
        if size > 1 and axis not in layout.split_axes:
            for after in _appended(layout, axis, shape, mesh_shape):
                yield Move(MoveKind.SLICE, (axis,), layout, after)


def _all_layouts(shape: Shape, mesh_shape: Shape) -> list[Layout]:
    found = level = [replicated(len(shape))]
    while level := list(dict.fromkeys(move.after for known in level for move in _slices(known, shape, mesh_shape))):
        found = found + level
    return found


def _moves(layout: Layout, shape: Shape, mesh_shape: Shape, cut_alike: list[Layout]) -> Iterator[Move]:
    yield from _slices(layout, shape, mesh_shape)
    for dim, axes in enumerate(layout.dims):
        if axes:
            without = Layout((*layout.dims[:dim], axes[:-1], *layout.dims[dim + 1 :]))
            yield Move(MoveKind.ALL_GATHER, axes[-1:], layout, without)
            for after in _appended(without, axes[-1], shape, mesh_shape):
                if after != layout:
                    yield Move(MoveKind.ALL_TO_ALL, axes[-1:], layout, after)
    for after in cut_alike:
        if after != layout:
            yield Move(MoveKind.PERMUTE, tuple(sorted({*layout.split_axes, *after.split_axes})), layout, after)
