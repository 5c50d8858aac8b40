import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import optim
from tests.optim.ranks import (
    MODES,
    collectives,
    f64,
    mesh_of,
    normal,
    on_ranks,
    partitioned_text,
    unconditional_collectives,
)


def all_updates(optimizer, params):
    def body(grads):
        def step(state, grad):
            return optimizer.update(grad, state, params)[::-1]

        return lax.scan(step, optimizer.init(params), grads)[1]

    return body


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("every", "ends"), [(3, [3, 6]), (lambda step: step + 1, [1, 3, 6])], ids=["fixed", "schedule"]
)
def test_updates_match_numpy(mode, every, ends):
    grads = normal(0, 4, 7, 5)
    optimizer = optim.accumulate_gradients(optax.sgd(0.1, momentum=0.5), "dp", every=every)
    wanted, momentum = np.zeros(grads.shape), 0
    for start, end in zip([0, *ends], ends, strict=False):
        momentum = 0.5 * momentum + f64(grads)[:, start:end].mean((0, 1))
        wanted[:, end - 1] = -0.1 * momentum
    np.testing.assert_allclose(on_ranks(all_updates(optimizer, jnp.zeros(5)), mode)(grads), wanted, atol=1e-7)


def test_half_precision_accumulates_wide_and_an_infinity_spoils_one_update_only():
    grads = np.full((4, 8), 60000, np.float16)
    grads[1, 2] = np.inf
    optimizer = optim.accumulate_gradients(optax.identity(), "dp", every=4)
    updates = on_ranks(all_updates(optimizer, jnp.float16(0)))(grads)
    assert updates.dtype == np.float16
    np.testing.assert_array_equal(updates[0], [0, 0, 0, np.inf, 0, 0, 0, 60000])


@pytest.mark.parametrize("check_vma", [True, False])
def test_state_crosses_steps_and_only_the_update_communicates(check_vma):
    mesh, spec = mesh_of(dp=4, mp=2), {"w": P("mp"), "b": P()}
    state_spec = (P(), {"w": P("dp", "mp"), "b": P("dp")})
    optimizer = optim.accumulate_gradients(optax.sgd(lambda step: 1.0), "dp", every=2, specs=spec)

    def body(params, state, x):
        grads = {"w": x[0], "b": optim.per_rank(params["b"], "dp")}
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def mapped(fn, in_specs, out_specs):
        return jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=check_vma))

    params, xs = {"w": np.zeros(6, np.float32), "b": np.ones(2, np.float32)}, normal(0, 2, 4, 6)
    state = mapped(optimizer.init, (spec,), state_spec)(params)
    step = mapped(body, (spec, state_spec, P("dp", "mp")), (spec, state_spec))
    text = partitioned_text(step, params, state, xs[0])
    assert [(kind, size) for kind, _, size in collectives(text)] == [("all-reduce", 4)] * (2 if check_vma else 1)
    assert not unconditional_collectives(text)
    for x in xs:
        params, state = step(params, state, x)
    np.testing.assert_allclose(params["w"], -f64(xs).mean((0, 1)), atol=1e-6)
    assert (state[0].mini_step, state[0].gradient_step) == (0, 1)


def test_a_gradient_that_jax_has_summed_is_refused():
    optimizer = optim.accumulate_gradients(optax.adam(0.1), "dp", every=2)
    with pytest.raises(ap.SpecError, match="already reduced"):
        on_ranks(lambda x: optimizer.update(lax.psum(x, "dp"), optimizer.init(x)))(np.ones(4))


def test_a_state_given_whole_to_every_rank_is_refused():
    optimizer = optim.accumulate_gradients(optax.adam(0.1), "dp", every=2)
    with pytest.raises(ap.SpecError, match=r"shape \(4,\): give the state the specs"):
        on_ranks(lambda x: optimizer.update(x, (optimizer.init(x)[0], jnp.zeros(4))))(np.ones(4))


@pytest.mark.parametrize("every", [0, 1.5, True])
def test_every_must_be_a_positive_integer(every):
    with pytest.raises(ap.SpecError, match="every must be"):
        optim.accumulate_gradients(optax.sgd(0.1), "dp", every=every)


@pytest.mark.parametrize("mode", MODES[:2])
def test_the_inner_optimizer_sees_only_synced_means(mode):
    clip = optim.clip_by_global_norm(0.1, specs=P())
    inner = optax.apply_if_finite(optax.chain(clip, optax.inject_hyperparams(optax.sgd)(1.0)), 3)
    grads = normal(0, 4, 2, 5)
    updates = on_ranks(all_updates(optim.accumulate_gradients(inner, "dp", every=2), jnp.zeros(5)), mode)(grads)
    mean = f64(grads).mean((0, 1))
    np.testing.assert_allclose(updates[0], [0 * mean, -0.1 * mean / np.linalg.norm(mean)], atol=1e-6)
