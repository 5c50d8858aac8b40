"""The optimizer sees one tree, though its leaves, and the rows of stacked ones, lie on several stages."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import autopar as ap
from tests.pipelines.checking import (
    BATCH,
    LAYERS,
    STACKED,
    assert_close,
    check,
    draw,
    mesh_of,
    plain_steps,
    scanned,
    unrolled,
)
from tests.workloads import FREE_LINKS

OPTIMIZERS = {
    "our clip": optax.chain(ap.optim.clip_by_global_norm(0.01), optax.sgd(1.0)),
    "stock clip": optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0, momentum=0.9)),
    "lamb": optax.lamb(optax.linear_schedule(0.1, 0.01, 3), eps=1e-3),
    "multi steps": optax.MultiSteps(optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0)), 2),
}
SLOW = {
    "exact clip": optax.chain(ap.optim.clip_by_global_norm(0.01, deterministic=True), optax.sgd(1.0)),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=4),
    "muon": optax.contrib.muon(0.02, adam_weight_decay=0.1, eps=1e-3),
    "noise": optax.noisy_sgd(0.1, key=jax.random.key(0)),
    "masked": optax.partition({"a": optax.sgd(0.1), "b": optax.set_to_zero()}, {"first": "b", "w": "a", "b": "b"}),
    "injected": optax.inject_hyperparams(optax.adam)(optax.cosine_decay_schedule(0.01, 5), eps=1e-3),
    "a start from the weights' norm": optax.contrib.dog(1.0, init_step=("heuristic", 0.01)),
    "l-bfgs": optax.lbfgs(0.1, memory_size=2, linesearch=None),
    "schedule free": optax.contrib.schedule_free_sgd(0.1),
}


@pytest.mark.parametrize("name", [*OPTIMIZERS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_an_optimizer_matches_one_device(name):
    check(scanned, STACKED, BATCH, optimizer=(OPTIMIZERS | SLOW)[name], mesh=mesh_of(pp=3), tolerance=3e-5)


def piped(optimizer, params=STACKED, batch=BATCH, **options):
    options = {"mesh": mesh_of(pp=2), "microbatches": 2, "hardware": FREE_LINKS} | options
    return ap.pipeline(scanned, optimizer, params, batch, **options)


def test_the_norm_is_over_all_stages_in_float64():
    pipe = piped(OPTIMIZERS["our clip"])
    state, _ = pipe(pipe.init(STACKED), BATCH)
    grads = jax.tree.leaves(jax.grad(scanned)(STACKED, BATCH))
    assert state.opt_state[0].norm == pytest.approx(np.sqrt(sum((np.float64(g) ** 2).sum() for g in grads)), rel=1e-6)


def test_a_step_that_is_not_finite_is_skipped_on_every_stage():
    optimizer = optax.apply_if_finite(optax.adam(0.1, eps=1e-3), 5)
    pipe = piped(optimizer)
    state, _ = pipe(pipe.init(STACKED), BATCH | {"y": np.where(np.eye(8, 4), np.nan, BATCH["y"])})
    assert_close(state.params, STACKED, 0)
    assert state.opt_state.total_notfinite == 1
    assert_close(pipe(state, BATCH)[0].params, plain_steps(scanned, optimizer, STACKED, BATCH, steps=1)[0])


def test_the_optimizer_is_given_the_loss():
    pipe = piped(optax.polyak_sgd())
    grads, loss = jax.grad(scanned)(STACKED, BATCH), scanned(STACKED, BATCH)
    updates, _ = optax.polyak_sgd().update(grads, optax.polyak_sgd().init(STACKED), STACKED, value=loss)
    assert_close(pipe(pipe.init(STACKED), BATCH)[0].params, optax.apply_updates(STACKED, updates))


def test_leaves_of_the_state_may_be_keys_or_one_value():
    def update(grads, state, params, value):
        return jax.tree.map(lambda g: -0.1 * g, grads), (value, value, state[2])

    optimizer = optax.GradientTransformationExtraArgs(lambda _: (*[jnp.zeros(())] * 2, jax.random.key(0)), update)
    pipe = ap.pipeline(unrolled, optimizer, LAYERS, BATCH, mesh=mesh_of(pp=2), microbatches=1)
    state, _ = pipe(pipe.init(LAYERS), BATCH)
    state, second = pipe(pipe.init(state.params, opt_state=state.opt_state), BATCH)
    _, third = pipe(state, BATCH)
    assert [second, third] == pytest.approx(plain_steps(unrolled, optax.sgd(0.1), LAYERS, BATCH)[2][1:], rel=1e-5)


def test_an_optimizer_that_mixes_large_leaves_is_refused():
    params = {"first": draw(512, 512), "w": draw(4, 512, 512), "b": draw(4, 512)}
    with pytest.raises(ap.PlanError, match=r"in the optimizer needs all of a f32\[.*on another stage"):
        piped(optax.flatten(optax.sgd(0.1)), params, {"x": draw(8, 512), "y": draw(8, 512)})


def test_the_optimizers_copy_of_the_weights_stays_with_them():
    params = {"first": draw(512, 512), "w": draw(4, 512, 512), "b": draw(4, 512)}
    state = piped(optax.contrib.prodigy(), params, {"x": draw(8, 512), "y": draw(8, 512)}).abstract_state
    copies, weights = (jax.tree.leaves(tree) for tree in (state.opt_state.params0, state.params))
    assert [(x.shape, x.sharding.mesh) for x in copies] == [(x.shape, x.sharding.mesh) for x in weights]


def test_narrow_gradients_are_summed_in_float32():
    def loss_fn(params, batch):
        return jnp.mean(ap.stage_boundary(batch @ params[0]) @ params[1], dtype=jnp.float32)

    params, batch = [jnp.ones((1, 1), jnp.bfloat16)] * 2, jnp.ones((512, 1), jnp.bfloat16)
    pipe = ap.pipeline(loss_fn, optax.sgd(1.0), params, batch, mesh=mesh_of(pp=2), microbatches=512)
    state, loss = pipe(pipe.init(params), batch)
    assert (float(loss), [w.item() for w in state.params]) == (1, [0, 0])  # a bfloat16 sum would stick at a half
