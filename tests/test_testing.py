"""`autopar.testing` passes what agrees, and catches what does not."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.testing import FREE_LINKS, assert_matches_plain, emulate_devices
from tests.planning.helpers import GRID, layer, normal, plan_on_grid

W, X = normal(16, 32), normal(8, 16, seed=1)


def test_devices_are_emulated_whatever_the_environment_asks_for():
    script = "from autopar.testing import *; emulate_devices(3); emulate_devices(3); import jax; print(jax.devices())"
    env = os.environ | {"JAX_PLATFORMS": "no_such_platform", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], env=env, capture_output=True)
    assert done.stdout.count(b"CpuDevice") == 3, done.stderr.decode()


@pytest.mark.parametrize(("count", "message"), [(4, "already started with 8 on cpu"), (0, "positive"), ("8", "'8'")])
def test_emulating_too_late_or_a_bad_count(count, message):
    assert jax.device_count() == 8
    with pytest.raises(ap.AutoparError, match=message):
        emulate_devices(count)
    assert jax.device_count() == 8


def test_donated_arguments_survive_and_keywords_and_static_values_pass():
    @ap.parallelize(mesh=GRID, hardware=FREE_LINKS, donate_argnums=(0, 1), static_argnames="power")
    def fn(w, key, *, x, power):
        return w * 2, jax.random.split(key)[0], lax.with_sharding_constraint(x @ w, P("dp")) ** power, "a name"

    w, key = fn.plan(W, jax.random.key(0), x=X, power=2).shard(W, jax.random.key(0))
    result = assert_matches_plain(fn, w, key, x=X, power=2)
    np.testing.assert_array_equal(result[0], 2 * np.asarray(w))
    assert result[3] == "a name" and not key.is_deleted()


def test_a_method_and_a_weak_scalar():
    class Model:
        @ap.parallelize(mesh=GRID, hardware=FREE_LINKS, static_argnums=0)
        def scale(self, x, factor):
            return x * factor

    assert assert_matches_plain(Model().scale, X.astype(jnp.bfloat16), jnp.asarray(2.0)).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("planned", "plain", "message"),
    [
        (lambda y: y, lambda y: y.at[2, 3].add(1e-2), r"result/y differs in 1 of 256 values; at \[2, 3\]"),
        (lambda y: y * 1e-3, lambda y: y * 1.01e-3, "result/y differs"),
        (lambda y: y.at[0, 0].set(jnp.nan), lambda y: y, "it is nan"),
        (lambda y: y.at[0].set(jnp.inf), lambda y: (y + 1).at[0].set(jnp.inf), "224 of 256"),
        (lambda y: y.argmax(1) + 10**6, lambda y: y.argmax(1) + 10**6 + 1, "8 of 8"),
        (lambda y: jax.random.key(0), lambda y: jax.random.key(1), "result/y differs"),
        (lambda y: y, lambda y: y[0], r"is float32\[8, 32\], and the plain function's is float32\[32\]"),
    ],
    ids=["one value", "small values", "nan", "beside infinity", "integers", "keys", "shape"],
)
def test_a_difference_is_named(planned, plain, message):
    endings = [planned]
    plan = plan_on_grid(lambda w, x: {"y": endings[-1](layer(w, x))}, W, X, in_specs=P("dp"))
    endings.append(plain)
    with pytest.raises(AssertionError, match=message):
        assert_matches_plain(plan, W, X)


def test_tolerances_can_be_given():
    shifts = [0.0]
    plan = plan_on_grid(lambda x: x + shifts[-1], X)
    shifts.append(0.01)
    assert_matches_plain(plan, X, atol=0.02)
    with pytest.raises(AssertionError):
        assert_matches_plain(plan, X, atol=0.005)


def test_a_plan_that_splits_nothing_draws_a_warning():
    with pytest.warns(UserWarning, match="splits no argument.*FREE_LINKS"):
        assert_matches_plain(plan_on_grid(layer, W, X, in_specs=P(), out_specs=P()), W, X)


def test_bad_use():
    with pytest.raises(ap.PlanError, match="takes a plan or a function that parallelize made"):
        assert_matches_plain(layer, W, X)
    plan = plan_on_grid(layer, W, X)
    with pytest.raises(ap.PlanError, match=r"x was planned as f32\[8,16\]"):
        assert_matches_plain(plan, W, X[:4])
    with pytest.raises(ap.PlanError, match="takes 2 arguments"):
        assert_matches_plain(plan, W)
