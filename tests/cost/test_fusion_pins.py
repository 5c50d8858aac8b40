import jax.numpy as jnp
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
