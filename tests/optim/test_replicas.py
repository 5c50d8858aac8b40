import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap

MESH = ap.ProcessMesh([[5, 1, 2, 3], [4, 0, 6, 7]], ["dp", "mp"])


def blocks_of(dtype):
    """Different random bits for each device, NaN payloads among them, and a negative zero on the first."""
    raw = np.random.default_rng(0).integers(
        0, 2 if dtype is bool else 256, (2, 4, 6 * np.dtype(dtype).itemsize), np.uint8
    )
    blocks = raw.view(dtype)
    blocks[0, 0, 0] = -0.0
    return blocks


def drifted(blocks, spec):
    mesh = MESH.to_jax()
    shards = [jax.device_put(blocks[at], device) for at, device in np.ndenumerate(mesh.devices)]
    length = 6 * int(np.prod([mesh.shape[name] for name in jax.tree.leaves(tuple(spec))]))
    return jax.make_array_from_single_device_arrays((length,), jax.NamedSharding(mesh, spec), shards)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, np.uint32, bool, np.complex64])
def test_replicas_take_the_bits_of_the_first_and_blocks_stay(dtype):
    blocks = blocks_of(dtype)
    wanted = {P(): blocks[:1, :1], P("mp"): blocks[:1], P("dp"): blocks[:, :1], P(("dp", "mp")): blocks}
    agreed = ap.broadcast_parameters([drifted(blocks, spec) for spec in wanted])
    for array, (spec, first) in zip(agreed, wanted.items(), strict=True):
        assert array.sharding.spec == spec
        for shard in array.addressable_shards:
            at = MESH.coordinate(jax.devices().index(shard.device))
            assert np.asarray(shard.data).tobytes() == np.broadcast_to(first, blocks.shape)[at].tobytes()


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map_specs_say_what_is_split(check_vma):
    def body(block):
        return ap.broadcast_parameters(block, specs=P("mp"))

    run = jax.shard_map(body, mesh=MESH.to_jax(), in_specs=P("dp", "mp"), out_specs=P(None, "mp"), check_vma=check_vma)
    np.testing.assert_array_equal(jax.jit(run)(np.arange(8.0).reshape(2, 4)), [[0, 1, 2, 3]])


def test_under_pmap():
    run = jax.pmap(lambda x: ap.broadcast_parameters(x, specs=P()), "i")
    np.testing.assert_array_equal(run(np.arange(3.0, 11)), [3] * 8)


def test_in_one_process_host_values_are_unchanged():
    tree = {"a": np.arange(3), "b": 1.5, "c": None}
    assert ap.broadcast_parameters(tree)["a"] is tree["a"]


def test_it_never_guesses():
    with pytest.raises(ap.SpecError, match="pass specs="):
        jax.pmap(ap.broadcast_parameters, "i")(np.arange(8.0))
    with pytest.raises(ap.SpecError, match="under jit"):
        jax.jit(ap.broadcast_parameters)(1.0)
    with pytest.raises(ap.SpecError, match="own sharding"):
        ap.broadcast_parameters(np.ones(2), specs=P())


def test_a_spec_of_none_is_not_taken_for_a_split():
    def body(block):
        return ap.broadcast_parameters({"w": block, "b": block}, specs={"w": P(), "b": None})

    with pytest.raises(ap.SpecError, match="b has the spec None"):
        jax.shard_map(body, mesh=MESH.to_jax(), in_specs=P("dp"), out_specs=P("dp"))(np.arange(2.0))


def test_functions_among_the_leaves_are_not_sent(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert ap.broadcast_parameters({"activation": jax.nn.gelu})["activation"] is jax.nn.gelu
