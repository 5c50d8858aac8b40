import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from benchmarks.workloads import WORKLOADS
from tests.planning.helpers import f32
from tests.search.milp import optimal_seconds
from tests.workloads import REFERENCE, plan_workload


def sgd(loss):
    def step(params, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), value

    return step


def two_layers(params, x):
    return jnp.mean((jnp.tanh(x @ params[0]) @ params[1]) ** 2)


def lookup(params, ids):
    return jax.nn.logsumexp(params[0][ids] @ params[0].T, axis=-1).mean()


def recurrent(params, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ params[0] + x), None), xs[0], xs)[0].sum()


SMALL = {
    "wide weights": (two_layers, [f32(4096, 16384), f32(16384, 4096)], f32(64, 4096)),
    "large batch": (two_layers, [f32(256, 512), f32(512, 256)], f32(65536, 256)),
    "in between": (two_layers, [f32(2048, 8192), f32(8192, 2048)], f32(8192, 2048)),
    "odd sizes": (two_layers, [f32(2050, 4098), f32(4098, 1028)], f32(4100, 2050)),
    "tied table": (lookup, [f32(32768, 1024)], jax.ShapeDtypeStruct((4096,), jnp.int32)),
    "loop": (recurrent, [f32(4096, 4096)], f32(16, 512, 4096)),
}


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(("shape", "slack"), [({"x": 4}, 1.001), ({"x": 2, "y": 4}, 1.02)])
def test_small_graphs_reach_the_milp_optimum(name, shape, slack):
    loss, params, batch = SMALL[name]
    plan = ap.plan(sgd(loss), params, batch, mesh=ap.ProcessMesh.from_shape(shape), hardware=REFERENCE)
    optimum = optimal_seconds(plan)
    assert 0.95 * optimum <= plan.cost.seconds <= slack * optimum


def test_pins_bind_the_search_and_the_oracle_alike():
    loss, params, batch = SMALL["large batch"]
    mesh = ap.ProcessMesh.from_shape({"x": 2, "y": 4})
    free = ap.plan(sgd(loss), params, batch, mesh=mesh, hardware=REFERENCE)
    pinned = ap.plan(sgd(loss), params, batch, mesh=mesh, hardware=REFERENCE, in_specs=(None, P("x", "y")))
    assert pinned.in_specs[1].dims_mapping == (0, 1)
    assert free.cost.seconds < pinned.cost.seconds <= 1.02 * optimal_seconds(pinned)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "sizes"), [("mlp", {}), ("gpt2", {"layers": 2})])
def test_workloads_are_within_two_percent_of_the_milp(name, sizes):
    plan = plan_workload(WORKLOADS[name]["real"](**sizes))
    assert plan.cost.seconds <= 1.02 * optimal_seconds(plan)
