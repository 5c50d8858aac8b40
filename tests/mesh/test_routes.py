"""Routes between layouts, checked without devices."""

import itertools
import math

import pytest

from autopar.mesh.layout import Layout, ways
from autopar.mesh.routes import MoveKind, cheapest_route, wire_bytes


def all_layouts(shape, mesh_shape):
    """Each axis is unused, pending or on a dimension, in every order."""
    found = {}
    for order in itertools.permutations(axis for axis, size in enumerate(mesh_shape) if size > 1):
        for places in itertools.product([None, "sum", *range(len(shape))], repeat=len(order)):
            on = {place: tuple(a for a, p in zip(order, places, strict=True) if p == place) for place in places}
            layout = Layout(tuple(on.get(dim, ()) for dim in range(len(shape))), tuple(sorted(on.get("sum", ()))))
            if fits(layout, shape, mesh_shape):
                found[layout] = None
    return list(found)


def fits(layout, shape, mesh_shape):
    used = layout.split_axes + layout.partial
    divides = all(size % ways(axes, mesh_shape) == 0 for size, axes in zip(shape, layout.dims, strict=True))
    return divides and len(used) == len(set(used)) and list(layout.partial) == sorted(layout.partial)


def held(layout, shape, mesh_shape):
    return math.prod(layout.local_shape(shape, mesh_shape))


def sent(move, shape, mesh_shape):
    return wire_bytes(move.kind, ways(move.axes, mesh_shape), held(move.before, shape, mesh_shape))


def routes_between(shape, mesh_shape, source, target):
    """The routes that win when bytes, steps or memory are dear, or when permutes are free."""
    prices = [
        lambda move: sent(move, shape, mesh_shape),
        lambda move: not move.is_local,
        lambda move: held(move.after, shape, mesh_shape) ** 8,
        lambda move: move.kind is not MoveKind.PERMUTE and sent(move, shape, mesh_shape),
    ]
    return list(dict.fromkeys(cheapest_route(shape, mesh_shape, source, target, price)[1] for price in prices))


def assert_does_what_its_kind_says(move, mesh_shape):
    before, after, axes = move.before, move.after, move.axes
    changed = [(old, new) for old, new in zip(before.dims, after.dims, strict=True) if old != new]
    summed, fresh = set(before.partial) - set(after.partial), set(after.partial) - set(before.partial)
    assert summed == (set(axes) if move.kind in (MoveKind.ALL_REDUCE, MoveKind.REDUCE_SCATTER) else set())
    assert fresh == (set(axes) if move.kind is MoveKind.PEND else set())
    grown, shrunk = sum(new == old + axes for old, new in changed), sum(old == new + axes for old, new in changed)
    if move.kind is MoveKind.PERMUTE:
        assert changed
        assert all(ways(old, mesh_shape) == ways(new, mesh_shape) for old, new in changed)
        assert {axis for old, new in changed for axis in old + new} == set(axes)
    else:
        assert grown == (move.kind in (MoveKind.SLICE, MoveKind.REDUCE_SCATTER, MoveKind.ALL_TO_ALL))
        assert shrunk == (move.kind in (MoveKind.ALL_GATHER, MoveKind.ALL_TO_ALL))
        assert len(changed) == grown + shrunk


@pytest.mark.parametrize(
    ("shape", "mesh_shape"),
    [
        ((8, 8, 8), (2, 4)),
        ((2, 4, 1), (2, 4)),
        ((6, 3), (2, 1, 3)),
        ((4, 2), (2, 2, 2)),
        ((), (2, 2, 2)),
        pytest.param((24, 12), (2, 3, 4), marks=pytest.mark.slow),
    ],
)
def test_every_pair_of_layouts_has_a_valid_chain_of_moves(shape, mesh_shape):
    for source, target in itertools.product(all_layouts(shape, mesh_shape), repeat=2):
        for route in routes_between(shape, mesh_shape, source, target):
            assert [source, *(move.after for move in route)] == [*(move.before for move in route), target]
            for move in route:
                assert fits(move.after, shape, mesh_shape), route
                assert_does_what_its_kind_says(move, mesh_shape)


def test_some_route_never_holds_more_than_its_larger_end():
    shape, mesh_shape = (8, 8, 8), (2, 4)
    for source, target in itertools.permutations(all_layouts(shape, mesh_shape), 2):
        routes = routes_between(shape, mesh_shape, source, target)
        peak = min(max(held(move.after, shape, mesh_shape) for move in route) for route in routes)
        assert peak <= max(held(end, shape, mesh_shape) for end in (source, target)), (source, target)


@pytest.mark.parametrize(
    ("source", "target", "kinds"),
    [
        (Layout(((0,), ())), Layout(((0,), ())), []),
        (Layout(((), ())), Layout(((0, 1), ())), ["slice"]),
        (Layout(((0, 1), ())), Layout(((), ())), ["all-gather"]),
        (Layout(((1,), ())), Layout(((), (1,))), ["all-to-all"]),
        (Layout(((0, 1), ())), Layout(((1, 0), ())), ["collective-permute"]),
        (Layout(((), ()), (0, 1)), Layout(((), ())), ["all-reduce"]),
        (Layout(((), ()), (0, 1)), Layout(((1,), ())), ["reduce-scatter", "all-reduce"]),
        (Layout(((), ()), (0,)), Layout(((), ()), (0, 1)), ["pend"]),
    ],
)
def test_textbook_pairs_get_their_textbook_route(source, target, kinds):
    assert [move.kind for move in routes_between((8, 8), (2, 4), source, target)[0]] == kinds
