"""Routes move the right data, and send as many bytes as predicted."""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autopar import ProcessMesh
from autopar.graph.ir import Value
from autopar.graph.origin import UNKNOWN
from autopar.program.steps import Buffer, Reshard
from tests.mesh.test_routes import all_layouts, routes_between, sent
from tests.runtime.layouts import assert_same, run_steps

MESHES = {
    "2x4": np.arange(8).reshape(2, 4),
    "2x2x2": np.arange(8).reshape(2, 2, 2),
    "shuffled": np.array([[5, 0, 3], [7, 2, 4]]),
    "unit axis": np.array([[[3, 1]], [[0, 2]]]),
}


def check_routes(array, mesh, count):
    """Samples routes so that each sequence of kinds comes up before any comes up twice."""
    mesh = ProcessMesh(MESHES[mesh])
    value, rng = Value(array.shape, array.dtype), random.Random(0)
    layouts = [
        x for x in all_layouts(array.shape, mesh.shape) if jnp.issubdtype(array.dtype, jnp.number) or not x.partial
    ]
    pairs = list(itertools.permutations(layouts, 2))
    by_kinds = {}
    for source, target in rng.sample(pairs, min(len(pairs), 10 * count)):
        for route in routes_between(array.shape, mesh.shape, source, target):
            by_kinds.setdefault(tuple(move.kind for move in route), []).append(route)
    routes = [route for turn in itertools.zip_longest(*by_kinds.values()) for route in turn if route][:count]
    for start in range(0, len(routes), 50):
        batch = routes[start : start + 50]
        steps = [Reshard([Buffer(value, r[0].before)], [Buffer(value, r[-1].after)], r, UNKNOWN) for r in batch]
        results, measured = run_steps(steps, {value: array}, mesh)
        for step in steps:
            assert_same(results[step.outputs[0]], array, str(step.route), tolerance=0)
        elements = sum(sent(move, array.shape, mesh.shape) for route in batch for move in route)
        assert measured.wire_bytes == pytest.approx(elements * array.dtype.itemsize)


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "mesh", "count"),
    [
        ((8, 8, 8), "2x4", 40),
        ((8, 4), "2x2x2", 20),
        ((2, 4, 1), "2x4", 10),
        ((6, 6), "shuffled", 20),
        ((4, 2), "unit axis", 8),
        ((), "2x2x2", 5),
        pytest.param((8, 8, 8), "2x4", 120, marks=pytest.mark.slow),
        pytest.param((8, 4, 2), "2x2x2", 80, marks=pytest.mark.slow),
    ],
)
def test_routes_deliver_the_array(shape, mesh, count):
    check_routes(counting(*shape) + 1, mesh, count)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "bfloat16", "complex64"])
def test_routes_move_any_dtype(dtype):
    check_routes(np.random.default_rng(0).integers(0, 3, (4, 4)).astype(jnp.dtype(dtype)), "unit axis", 8)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_routes_move_keys(impl):
    check_routes(jax.random.split(jax.random.key(0, impl=impl), (4, 4)), "unit axis", 6)
