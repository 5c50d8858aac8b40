import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.planning.helpers import FREE_LINKS, GRID, LINE, assert_close, compilations, f32, layer, normal

X, W = normal(8, 16), normal(16, 32, seed=1)


def test_it_plans_again_for_other_shapes_only():
    parallel = ap.parallelize(layer, hardware=FREE_LINKS)
    placed = ap.shard_tensor(X, GRID, P("mp")), jax.device_put(X, jax.devices()[1])
    with compilations("layer") as seen:
        results = [parallel(W, x) for x in (X, X[:4], jnp.asarray(X), X.astype(np.float64), *placed)]
    assert len(seen) == 2
    assert_close(results[:2], [layer(W, X), layer(W, X[:4])])
    assert parallel.plan(f32(16, 32), f32(8, 16)) is parallel.plan(W, X) is not parallel.plan(W, X[:4])
    assert parallel.__name__ == "layer"


def test_state_that_starts_as_python_scalars_compiles_once():
    @ap.parallelize(donate_argnums=0)
    def counted(state, x):
        return {"steps": state["steps"] + 1, "total": state["total"] + x.sum()}

    state = {"steps": 0, "total": 0.0}
    with compilations("counted") as seen:
        for _ in range(3):
            state = counted(state, np.ones(8, np.float32))
    assert (len(seen), state) == (1, {"steps": 3, "total": 24})


def test_a_weak_scalar_and_a_strong_one_promote_as_under_jit():
    def scale(x, factor):
        return x * factor, x.astype(jnp.float32).sum()

    parallel, x = ap.parallelize(scale), X.astype(jnp.bfloat16)
    assert [parallel(x, factor)[0].dtype for factor in (2.0, np.float32(2))] == [jnp.bfloat16, jnp.float32]


def test_keyword_arguments():
    @ap.parallelize(mesh=LINE, in_specs=(None, P("x")))
    def affine(w, x, scale=1.0, *, shift=0.0):
        return layer(w, x) * scale + shift

    assert affine.plan(W, X) is affine.plan(x=X, w=W)
    assert affine.plan(W, X, 2.0) is affine.plan(W, X, scale=3.0)
    assert_close(affine(W, x=X, shift=1.0), layer(W, X) + 1)
    assert_close(affine(W, X, shift=1.0, scale=2.0), layer(W, X) * 2 + 1)
    assert "shift" in affine.plan(W, X, shift=1.0).explain()
    assert affine.plan(W, X, 2.0).in_specs[1].dims_mapping == (0, -1)


def test_specs_and_roles_may_name_arguments_that_a_call_leaves_out():
    @ap.parallelize(mesh=LINE, in_specs=(P("x"), P(), P(None, "x")), input_argnums=(0, 2))
    def masked(x, scale=1.0, mask=None):
        return x * scale if mask is None else x * mask

    assert [spec.dims_mapping for spec in masked.plan(X).in_specs] == [(0, -1)]
    plan = masked.plan(X, mask=X)
    assert [spec.dims_mapping for spec in plan.in_specs] == [(0, -1), (-1, 0)]
    assert "input" in plan.explain("mask")


@pytest.mark.parametrize("marks", [dict(static_argnums=1), dict(static_argnames="power")])
def test_static_arguments_by_number_or_name(marks):
    @ap.parallelize(**marks)
    def repeat(x, power=1):
        return jnp.tile(x, (power, 1))

    assert [repeat(X).shape[0], repeat(X, 2).shape[0], repeat(X, power=3).shape[0]] == [8, 16, 24]
    assert repeat.plan(X, 2) is repeat.plan(X, power=2)
    with pytest.raises(ap.PlanError, match="hashable"):
        repeat(X, [2])


def test_donation_by_name():
    parallel = ap.parallelize(lambda *, state: state + 1, donate_argnames="state")
    state = parallel(state=X)
    parallel(state=state)
    assert state.is_deleted()


def test_methods():
    class Model:
        def __init__(self, factor):
            self.factor = factor

        @ap.parallelize(static_argnums=0)
        def apply(self, x):
            return x * self.factor

    double, triple = Model(2), Model(3)
    assert_close((double.apply(X), triple.apply(x=X)), (X * 2, X * 3))
    assert double.apply.plan(X) is Model.apply.plan(double, X)


def test_settings_that_change_the_trace_plan_again():
    parallel = ap.parallelize(lambda x: x + jnp.zeros(16))
    assert parallel(X).dtype == jnp.float32
    with jax.enable_x64():
        assert parallel(X).dtype == jnp.float64
    dot = ap.parallelize(jnp.dot)
    assert "HIGHEST" not in dot.plan(X, W).lower().as_text()
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in dot.plan(X, W).lower().as_text()


def test_inside_jit():
    parallel = ap.parallelize(layer, hardware=FREE_LINKS)
    assert_close(jax.jit(parallel)(W, X), layer(W, X))
    assert_close(parallel(W, X), layer(W, X))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ap.parallelize(donate=0), "no option 'donate'.*donate_argnums"),
        (lambda: ap.parallelize(GRID), "mesh="),
        (lambda: ap.parallelize(layer, static_argnames="y"), r"\['y'\]"),
        (lambda: ap.parallelize(layer, donate_argnums=2), r"\[2\].*takes 2"),
        (lambda: ap.parallelize(layer, donate_argnums=-3), r"\[-3\].*takes 2"),
        (lambda: ap.parallelize(layer)(W, {"mode": {"fast"}}), "x/mode is a set"),
    ],
)
def test_bad_use(make, message):
    with pytest.raises(ap.PlanError, match=message):
        make()
