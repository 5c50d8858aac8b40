"""A small training step, and the checks that the planning tests share."""

from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import autopar as ap
from autopar.testing import FREE_LINKS

LINE = ap.ProcessMesh.from_shape({"x": 8})
GRID = ap.ProcessMesh.from_shape({"dp": 2, "mp": 4})
ADAM = optax.adam(1e-2)

plan_on_line = partial(ap.plan, mesh=LINE, hardware=FREE_LINKS)
plan_on_grid = partial(ap.plan, mesh=GRID, hardware=FREE_LINKS)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def layer(w, x):
    return jnp.tanh(x @ w)


def loss_fn(params, batch):
    return jnp.mean((jnp.tanh(batch["x"] @ params["up"]) @ params["down"] - batch["y"]) ** 2)


def step(params, opt_state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(params, batch)
    updates, opt_state = ADAM.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


def init_state(key):
    up, down = jax.random.split(key)
    params = {"up": jax.random.normal(up, (16, 32)), "down": jax.random.normal(down, (32, 16))}
    return params, ADAM.init(params)


def step_args():
    params = {"up": normal(16, 32), "down": normal(32, 16, seed=1)}
    return params, jax.device_get(ADAM.init(params)), {"x": normal(8, 16, seed=2), "y": normal(8, 16, seed=3)}


def assert_close(actual, expected, tolerance=1e-4):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=tolerance, atol=tolerance)


def assert_runs_like_jit(plan, fn, *args):
    expected = jax.jit(fn)(*args)
    result = plan(*args)
    assert_close(result, expected)
    for leaf, sharding in zip(jax.tree.leaves(result), jax.tree.leaves(plan.out_shardings), strict=True):
        assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)


def is_split(spec):
    return any(axes != -1 for axes in spec.dims_mapping)


@contextmanager
def compilations(name):
    """Gathers an entry for each time that XLA compiles the function called `name`."""
    seen = []

    def listen(event, duration, fun_name="", **details):
        if event.endswith("backend_compile_duration") and fun_name == f"jit({name})":
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
