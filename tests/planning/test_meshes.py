"""Every way to say which devices a plan is for."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.planning.helpers import FREE_LINKS, GRID, assert_close, assert_runs_like_jit, f32, layer, normal

X, W = normal(24, 16), normal(16, 24, seed=1)
DEVICES = np.array(jax.devices())
NAMES = ("dp", "mp")
MESHES = {
    "none": (None, range(8)),
    "six": (6, range(6)),
    "one": (1, [0]),
    "auto": (Mesh(DEVICES[::-1].reshape(2, 4), NAMES), range(7, -1, -1)),
    "explicit": (Mesh(DEVICES[4:].reshape(2, 2), NAMES, axis_types=(AxisType.Explicit,) * 2), range(4, 8)),
    "make_mesh": (jax.make_mesh((2, 4), NAMES), range(8)),
    "abstract": (AbstractMesh((2, 4), NAMES), range(8)),
    "shuffled": (ap.ProcessMesh([[7, 2], [1, 4]]), [7, 2, 1, 4]),
    "sub-mesh": (GRID[1], range(4, 8)),
    "unit axes": (ap.ProcessMesh([[[3], [5]]]), [3, 5]),
    "one far device": (ap.ProcessMesh([6]), [6]),
}


@pytest.mark.parametrize(("mesh", "ranks"), MESHES.values(), ids=MESHES)
def test_it_runs_on_the_ranks_of_the_mesh(mesh, ranks):
    plan = ap.plan(layer, W, X, mesh=mesh, hardware=FREE_LINKS)
    assert plan.mesh.process_ids == tuple(ranks)
    assert plan.cost.flops == 2 * 24 * 16 * 24 / len(ranks)
    result = plan(W, jnp.asarray(X))
    assert_close(result, layer(W, X))
    for rank in ranks:
        (shard,) = (shard for shard in result.addressable_shards if shard.device == DEVICES[rank])
        np.testing.assert_array_equal(shard.data, np.asarray(result)[plan.out_specs.block(result.shape, rank)])


def test_arguments_may_have_explicit_shardings():
    mesh = jax.make_mesh((2, 4), NAMES)
    w, x = jax.device_put((W, X), NamedSharding(mesh, P("dp", "mp")))
    plan = ap.plan(layer, w, x, mesh=mesh, in_specs=(P("dp", "mp"), P("mp")))
    for _ in range(2):
        assert_close(plan(w, x), layer(W, X))
    assert_close(jax.jit(plan)(w, x), layer(W, X))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_enclosing_mesh_is_the_default(kind):
    def pinned(w, x):
        return lax.with_sharding_constraint(layer(w, x), P("mp"))

    parallel, expected = ap.parallelize(pinned), layer(W, X)
    for devices in (DEVICES[:3:-1], DEVICES):
        with jax.set_mesh(Mesh(devices.reshape(2, -1), NAMES, axis_types=(kind,) * 2)):
            result = parallel(W, jnp.asarray(X))
            nested = jax.jit(parallel)(W, X)
        assert list(result.sharding.mesh.devices.flat) == list(devices)
        assert_close((result, nested), (expected, expected))


def test_a_given_mesh_wins_over_an_enclosing_one():
    expected = layer(W, X)
    with jax.set_mesh(jax.make_mesh((8,), ("other",))):
        plan = ap.plan(layer, W, X, mesh=GRID[1], hardware=FREE_LINKS)
        w = plan.init(lambda w: w * 1, W)
        results = plan(w, X), plan(w, jnp.asarray(X)), plan(*plan.shard(W, X))
        assert plan.verify().flops.ratio == 1
    assert_close(results, (expected,) * 3)


def test_pins_supply_the_mesh():
    plan = ap.plan(layer, W, X, in_specs=(None, ap.DistSpec(GRID[1], ["mp", -1])))
    assert plan.mesh == GRID[1]
    assert_runs_like_jit(plan, layer, W, X)


def test_a_mesh_larger_than_the_devices_plans_but_does_not_run():
    plan = ap.plan(
        layer, f32(16, 24), f32(24, 16), mesh=ap.ProcessMesh.from_shape({"dp": 8, "mp": 8}), hardware=FREE_LINKS
    )
    assert "64 devices" in plan.explain()
    for use in (lambda: plan(W, X), plan.lower, plan.verify, lambda: plan.in_shardings, lambda: plan.shard(W)):
        with pytest.raises(ap.SpecError, match="needs 64 devices, but got only 8"):
            use()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(mesh=0), "at least one device"),
        (dict(mesh={"dp": 8}), "from_shape"),
        (dict(mesh=True), "whole number.*True"),
        (dict(in_specs=P("dp")), "mesh="),
        (dict(mesh=4, in_specs=ap.DistSpec(GRID, [0, -1])), "pins are on"),
    ],
)
def test_bad_meshes(options, message):
    with pytest.raises(ap.SpecError, match=message):
        ap.plan(layer, W, X, **options)


def test_planning_starts_no_backend():
    script = """
import jax, autopar as ap
jax.config.update("jax_platforms", "none_such")  # any use of a backend now fails
from tests.planning.helpers import FREE_LINKS, GRID, f32, layer
for make in (ap.plan, ap.complete):
    plan = make(jax.grad(lambda w, x: layer(w, x).sum()), f32(16, 32), f32(8, 16), mesh=GRID, hardware=FREE_LINKS)
    print(plan.explain(), plan.in_specs, plan.out_specs, plan.collectives, plan)
"""
    root = __file__.rpartition("tests")[0]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
