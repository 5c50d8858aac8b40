import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.planning.helpers import FREE_LINKS, GRID, assert_close, assert_runs_like_jit, f32, layer, normal

X, W = normal(8, 16), normal(16, 32, seed=1)
SHUFFLED = ap.ProcessMesh([[6, 3], [2, 5]], ["dp", "mp"])


@pytest.mark.parametrize("spec", [["mp", None], P("mp"), P("mp", P.UNCONSTRAINED), ap.DistSpec(SHUFFLED, [1, -1])])
def test_each_rank_gets_its_block(spec):
    placed = ap.shard_tensor(X, SHUFFLED, spec)
    blocks = {shard.device: shard.data for shard in placed.addressable_shards}
    for rank in SHUFFLED.process_ids:
        expected = X[ap.DistSpec(SHUFFLED, [1, -1]).block(X.shape, rank)]
        np.testing.assert_array_equal(blocks[jax.devices()[rank]], expected)


def test_it_moves_between_meshes_and_takes_scalars_and_keys():
    moved = ap.shard_tensor(ap.shard_tensor(X, SHUFFLED, ["dp", "mp"]), GRID, [None, "mp"])
    assert moved.sharding == ap.DistSpec(GRID, [-1, 1]).sharding()
    np.testing.assert_array_equal(moved, X)
    assert len(ap.shard_tensor(1.5, GRID, []).devices()) == 8
    assert ap.shard_tensor(jax.random.split(jax.random.key(0), 4), GRID, ["mp"]).sharding.spec == P("mp")


def pinned(w, x, mesh=GRID):
    return ap.shard_tensor(layer(w, x), mesh, ["mp", "dp"])


def test_under_plain_jit_and_grad():
    assert jax.jit(pinned)(W, X).sharding.spec == P("mp", "dp")
    assert_close(jax.grad(lambda w: pinned(w, X).sum())(W), jax.grad(lambda w: layer(w, X).sum())(W))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_under_an_explicit_mesh(wrap):
    with jax.set_mesh(jax.make_mesh((2, 4), ("dp", "mp"))):
        result = wrap(pinned)(W, X)
    assert result.sharding.spec == P("mp", "dp")


def test_under_jit_on_an_explicitly_sharded_array():
    mesh = jax.make_mesh((2, 4), ("dp", "mp"))
    x = jax.device_put(X, jax.NamedSharding(mesh, P("dp")))
    assert jax.jit(lambda x: ap.shard_tensor(x, mesh, [None, "mp"]))(x).sharding.spec == P(None, "mp")


def test_in_a_plan_it_pins_the_value_and_supplies_the_mesh():
    plan = ap.plan(lambda w, x: pinned(w, x, SHUFFLED), W, X, hardware=FREE_LINKS)
    assert plan.out_specs == ap.DistSpec(SHUFFLED, ["mp", "dp"])
    assert_runs_like_jit(plan, layer, W, X)


def test_in_a_plan_it_needs_no_devices_even_for_a_constant():
    mesh = ap.ProcessMesh.from_shape({"dp": 8, "mp": 8})
    plan = ap.complete(lambda x: pinned(ap.shard_tensor(W, mesh, [None, "dp"]), x, mesh), f32(8, 16), mesh=mesh)
    assert plan.in_specs[0].dims_mapping == (1, -1)


@pytest.mark.parametrize(
    ("x", "spec", "message"),
    [
        (normal(17, 2), ["mp", None], "size 17"),
        (X, ["tp", None], "no axis 'tp'"),
        (X, ["dp"], "rank 1"),
        ({"x": X}, P(), "jax.tree.map"),
        ("text", P(), "one array"),
        (f32(8), P(), "one array"),
    ],
)
def test_bad_input(x, spec, message):
    with pytest.raises(ap.SpecError, match=message):
        ap.shard_tensor(x, GRID, spec)


def test_a_bad_pin_in_a_plan_names_its_line():
    with pytest.raises(ap.SpecError, match=r"test_placement\.py:\d+.*size 17"):
        ap.complete(lambda x: ap.shard_tensor(jnp.sin(x), GRID, ["mp"]), f32(17), mesh=GRID)
