import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import optim
from tests.optim.ranks import MODES, collectives, f64, mesh_of, normal, on_ranks, partitioned_text

LEAVES = st.tuples(
    st.lists(st.integers(0, 5), max_size=2),
    st.sampled_from([np.float32, np.float16, jnp.bfloat16]),
    st.sampled_from([None, P("dp"), P("mp"), P(("dp", "mp"))]),
)


@settings(max_examples=10)
@given(
    leaves=st.lists(LEAVES, min_size=1, max_size=5),
    shape=st.sampled_from([(4, 2), (3, 2), (1, 2)]),
    axes=st.sampled_from([("dp",), ("dp", "mp"), ("mp", "dp")]),
    bucket_bytes=st.sampled_from([2**20, 40, 0]),
    mode=st.sampled_from(MODES[:2]),
)
def test_random_trees_match_numpy(leaves, shape, axes, bucket_bytes, mode):
    grads = [normal(i, *shape, *dims, dtype=dtype) for i, (dims, dtype, _) in enumerate(leaves)]
    specs = [spec for *_, spec in leaves]

    def body(grads):
        options = dict(specs=specs, bucket_bytes=bucket_bytes)
        whole = optim.sync_gradients(grads, axes, **options)
        own = optim.sync_gradients(grads, axes, scatter=True, **options)
        gathered = optim.gather_parameters(own, axes, like=grads, **options)
        return whole, gathered, own, optim.slice_parameters(whole, axes, specs=specs)

    results = on_ranks(body, mode, dp=shape[0], mp=shape[1])(grads)
    for x, spec, whole, gathered, own, sliced in zip(grads, specs, *results, strict=True):
        summed = tuple(i for i, name in enumerate(("dp", "mp")) if name in axes and name not in str(spec))
        wanted = np.broadcast_to(f64(x).sum(summed, keepdims=True) / np.prod(shape[: len(axes)]), x.shape)
        assert whole.dtype == gathered.dtype == own.dtype == x.dtype
        for found, expected in ((whole, wanted), (gathered, wanted), (own, f64(sliced))):
            np.testing.assert_allclose(f64(found), expected, rtol=float(jnp.finfo(x.dtype).eps), atol=1e-6)


@pytest.mark.parametrize("check_vma", [True, False])
def test_replicated_and_fsdp_weights_get_the_gradient_of_the_mean_loss(check_vma):
    params, x = {"w": normal(0, 8, 3), "b": normal(1, 3), "unused": normal(2, 2)}, normal(3, 16, 8)
    specs = {"w": P("dp"), "b": P(), "unused": P()}

    def loss(params, x):
        return jnp.mean((x @ lax.all_gather(params["w"], "dp", tiled=True) + params["b"]) ** 2)

    def body(params, x):
        return optim.sync_gradients(jax.grad(loss)(optim.per_rank(params, "dp"), x), "dp", specs=specs)

    step = jax.shard_map(body, mesh=mesh_of(dp=4), in_specs=(specs, P("dp")), out_specs=specs, check_vma=check_vma)
    grads = jax.jit(step)(params, x)
    residual = 2 * (f64(x) @ params["w"] + params["b"]) / 48
    np.testing.assert_allclose(grads["w"], x.T @ residual, atol=1e-5)
    np.testing.assert_allclose(grads["b"], residual.sum(0), atol=1e-5)
    np.testing.assert_array_equal(grads["unused"], 0)


def test_a_gradient_that_jax_has_summed_is_refused():
    def body(params, x):
        return optim.sync_gradients(jax.grad(lambda p: jnp.sum(p["w"] * x + p["b"]))(params), "dp")

    step = jax.shard_map(body, mesh=mesh_of(dp=4), in_specs=(P(), P("dp")), out_specs=P())
    with pytest.raises(ap.SpecError, match=r"(?s)already reduced.*per_rank.*b over.*w over"):
        jax.eval_shape(step, {"w": 1.0, "b": 1.0}, np.ones(4))


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, ["f32[24]", "f32[48]"]),
        ({"upcast": False}, ["f16[24]", "f32[48]"]),
        ({"bucket_bytes": 128}, ["f32[16]", "f32[24]", "f32[32]"]),
        ({"bucket_bytes": 0}, ["f32[8]"] * 9),
        ({"specs": [P("dp")] * 4 + [None] * 5}, ["f32[16]", "f32[24]"]),
    ],
)
def test_one_all_reduce_per_bucket(options, wanted):
    grads = [np.ones((4, 8), dtype) for dtype in (np.float32, np.float16, np.float32) * 3]
    text = partitioned_text(on_ranks(lambda grads: optim.sync_gradients(grads, "dp", **options)), grads)
    assert collectives(text) == [("all-reduce", shape, 4) for shape in wanted]


@pytest.mark.parametrize("upcast", [True, False])
def test_half_precision_does_not_overflow(upcast):
    grads = [np.full((4, 4), jnp.finfo(dtype).max, dtype) for dtype in (np.float16, jnp.bfloat16)]
    sync = on_ranks(lambda g: [optim.sync_gradients(g, "dp", scatter=s, upcast=upcast) for s in (False, True)])
    for result, x in zip(jax.tree.leaves(sync(grads)), grads * 2, strict=True):
        np.testing.assert_array_equal(f64(result), f64(x).max())


@pytest.mark.parametrize("mode", MODES)
def test_a_sharded_optimizer_takes_the_same_step_with_two_collectives(mode):
    params, grads = [normal(0, 5, 3), normal(1, 2)], [normal(2, 4, 5, 3), normal(3, 4, 2)]
    optimizer = optax.sgd(0.5, momentum=0.9)

    def body(grads):
        own = optim.slice_parameters(params, "dp")
        updates, state = optimizer.update(optim.sync_gradients(grads, "dp", scatter=True), optimizer.init(own))
        return optim.gather_parameters(optax.apply_updates(own, updates), "dp", like=params), state

    step = on_ranks(body, mode)
    results, state = step(grads)
    assert [leaf.shape for leaf in jax.tree.leaves(state)] == [(4, 4), (4, 1)]
    for result, param, grad in zip(results, params, grads, strict=True):
        np.testing.assert_allclose(result, np.broadcast_to(param - 0.5 * f64(grad).mean(0), grad.shape), atol=1e-6)
    if mode != "pmap":
        assert [kind for kind, *_ in collectives(partitioned_text(step, grads))] == ["all-gather", "reduce-scatter"]


def test_an_empty_tree():
    assert on_ranks(lambda x: (x, optim.sync_gradients({"a": None}, "dp")))(np.ones(4))[1] == {"a": None}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: optim.sync_gradients({"n": x.astype(int)}, "dp"), "n is int32"),
        (lambda x: optim.sync_gradients(x, "dp", bucket_bytes=-1), "bucket_bytes"),
        (lambda x: optim.sync_gradients(x, "mp"), "not bound"),
        (lambda x: optim.sync_gradients([x], "dp", specs={"a": P()}), "prefix"),
        (lambda x: optim.gather_parameters([x], "dp", like=x), "structure"),
        (lambda x: optim.gather_parameters(x, "dp", like=x), r"has shape \(8,\).*gives \(2,\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ap.SpecError, match=message):
        on_ranks(call)(np.ones((4, 8)))
