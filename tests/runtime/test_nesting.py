"""A planned function inside JAX's transformations, and under a mesh with Explicit axes."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.planning.helpers import FREE_LINKS, GRID, assert_close, compilations, layer, normal, plan_on_grid

W, X, BATCHES = normal(16, 16) / 4, normal(8, 16, seed=1), normal(3, 8, 16, seed=2)
KINDS = {
    "auto": (AxisType.Auto,) * 2,
    "explicit": (AxisType.Explicit,) * 2,
    "mixed": (AxisType.Auto, AxisType.Explicit),
}


def jax_mesh(kind):
    return Mesh(GRID.to_jax().devices, GRID.dim_names, KINDS[kind])


def descend(w, x):
    loss, gradient = jax.value_and_grad(lambda w: (layer(w, x) ** 2).mean())(w)
    return w - gradient, loss


@pytest.fixture(scope="module")
def expected():
    return jax.device_get(lax.scan(descend, W, BATCHES))


def test_a_function_is_planned_at_its_first_call_inside_a_scan(expected):
    step = ap.parallelize(descend, mesh=8, hardware=FREE_LINKS, donate_argnums=0)
    w, losses = jax.jit(lambda w, batches: lax.scan(step, w, batches))(W, BATCHES)
    assert_close((w, losses), expected)
    assert not w.sharding.is_fully_replicated


@pytest.mark.parametrize("kind", KINDS)
def test_a_scan_under_set_mesh(kind, expected):
    with jax.set_mesh(jax_mesh(kind)):
        step = ap.parallelize(descend, hardware=FREE_LINKS, in_specs=(P(("dp", "mp")), None))
        (w,) = step.plan(W, X).shard(W)
        w, losses = jax.jit(lambda w: lax.scan(step, w, BATCHES))(w)
        assert_close((w * 1, losses * 1), expected)


def test_a_scan_over_explicit_arrays_with_no_mesh_set(expected):
    w = jax.device_put(W, jax.NamedSharding(jax_mesh("explicit"), P("mp")))
    assert_close(lax.scan(plan_on_grid(descend, W, X, in_specs=(P("mp"), None)), w, BATCHES), expected)


def test_results_can_be_used_under_explicit_axes_and_outside_them(expected):
    plan = plan_on_grid(descend, W, X, in_specs=(P("mp"), None), donate_argnums=0)
    with compilations("descend") as seen, jax.set_mesh(jax_mesh("explicit")):
        w = plan.init(lambda w: w, W)
        for batch in BATCHES[:2]:
            before, (w, loss) = w, plan(w, batch)
            assert before.is_deleted() and jax.typeof(w + 1).sharding.spec == P("mp", None)
        assert_close(loss * 1, expected[1][1])
    assert len(seen) == 1
    assert_close(plan(w, BATCHES[2])[0] + np.float32(0), expected[0])


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_inside_jit_under_another_mesh(kind):
    plan = plan_on_grid(layer, W, X)
    other = Mesh(jax.devices(), "all", KINDS[kind][:1])
    with jax.set_mesh(other), pytest.raises(ap.PlanError, match=r"'mp': 4.*set_mesh of \{'all': 8\}"):
        jax.jit(plan)(W, X)


@pytest.mark.parametrize(
    "mapped", [jax.pmap, lambda fn: jax.shard_map(fn, mesh=GRID.to_jax(), in_specs=P(), out_specs=P())]
)
@pytest.mark.parametrize("mesh", [None, GRID])
def test_inside_shard_map_and_pmap(mapped, mesh):
    with pytest.raises(ap.PlanError, match="inside shard_map or pmap; put the shard_map inside"):
        mapped(ap.parallelize(lambda x: x * 2, mesh=mesh))(X)


def test_init_inside_jit():
    with pytest.raises(ap.PlanError, match=r"plan\.init.*outside jit"):
        jax.jit(lambda w: plan_on_grid(layer, W, X).init(lambda w: w, w))(W)
