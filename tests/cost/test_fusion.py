from dataclasses import replace

import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.planning.helpers import f32
from tests.workloads import REFERENCE


def test_a_pin_that_moves_nothing_changes_no_price():
    mesh = ap.ProcessMesh.from_shape({"x": 2})

    def seconds(pin):
        def total(a, b, c):
            return jnp.sum(pin(a + b + c), axis=1)

        args = [f32(1024, 1024)] * 3
        return ap.complete(total, *args, mesh=mesh, hardware=REFERENCE, in_specs=P("x")).cost.seconds

    assert seconds(lambda x: ap.shard_tensor(x, mesh, P("x"))) == seconds(lambda x: x)


@pytest.mark.parametrize("platform", ["tpu", "gpu", "cpu"])
@pytest.mark.parametrize("pinned", [False, True])
def test_a_layer_of_a_residual_stream_costs_the_same_at_any_depth(platform, pinned):
    mesh = ap.ProcessMesh.from_shape({"x": 1})

    def forward(weights, x):
        for w in weights:
            x = x + jnp.tanh((x - x.mean(-1, keepdims=True)) @ w) @ w
            x = ap.shard_tensor(x, mesh, P()) if pinned else x
        return x

    def cost(layers):
        hardware = replace(REFERENCE, platform=platform)
        return ap.complete(forward, [f32(64, 64)] * layers, f32(65536, 64), mesh=mesh, hardware=hardware).cost

    shallow, deep = cost(4), cost(32)
    assert deep.seconds == pytest.approx(8 * shallow.seconds, rel=0.05)
    assert deep.peak_bytes == pytest.approx(shallow.peak_bytes, rel=0.05)
