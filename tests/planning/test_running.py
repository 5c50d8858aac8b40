"""Calling a plan: placement, donation, compiling once, and use under other transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.planning.helpers import (
    GRID,
    assert_close,
    assert_runs_like_jit,
    compilations,
    f32,
    init_state,
    is_split,
    layer,
    normal,
    plan_on_grid,
    plan_on_line,
    step,
    step_args,
)

X, W = normal(8, 16), normal(16, 16, seed=1) / 4


@pytest.fixture(scope="module")
def training():
    return plan_on_grid(step, *step_args(), donate_argnums=(0, 1))


def test_training_matches_one_device(training):
    params, opt_state, batch = step_args()
    ours = theirs = (params, opt_state)
    for _ in range(3):
        ours, theirs = training(*ours[:2], batch), jax.jit(step)(*theirs[:2], batch)
    assert_close(ours, theirs)
    assert training.out_specs[:2] == training.in_specs[:2]


def test_it_compiles_once_wherever_the_arguments_lie():
    def counted(count, w, x):
        return count + 1, w + 1, layer(w, x).sum()

    plan = plan_on_grid(counted, 0, W, X)
    elsewhere = ap.ProcessMesh([3, 1], ["other"])
    batches = X, X.astype(np.float64), jnp.asarray(X), jax.device_put(X, jax.devices()[5])
    batches += ap.shard_tensor(X, elsewhere, P("other")), ap.shard_tensor(X, GRID, P("mp"))
    count, w = 0, W
    with compilations("counted") as seen:
        for batch in batches:
            count, w, _ = plan(count, w, batch)
        assert plan(np.int32(4), W, X)[0] == plan(jnp.int32(4), W, X)[0] == plan(4, W, X)[0] == 5
    assert (len(seen), count) == (1, len(batches))


def test_donation_frees_the_state_and_nothing_else(training):
    for _ in range(2):
        args = training.shard(*step_args())
        training(*args)
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(args[:2]))
        assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(args[2]))
    with pytest.raises(ap.PlanError, match=r"(?s)params/down was deleted.*donation.*params/up was"):
        training(*args)


def test_without_donation_arguments_survive():
    plan = plan_on_line(jnp.sin, X)
    (x,) = plan.shard(X)
    plan(x)
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("mesh", [1, GRID], ids=["one device", "grid"])
def test_donating_what_shard_returned_spares_the_original(mesh):
    plan = ap.plan(jnp.sin, X, mesh=mesh, in_specs=P(), donate_argnums=0)
    original = jnp.asarray(X)
    plan(*plan.shard(original))
    np.testing.assert_array_equal(original, X)


@pytest.mark.parametrize("donated", [(), (0,), (1,), (0, 1)])
@pytest.mark.parametrize("spec", [P(), P("x")])
def test_two_leaves_may_be_one_array(donated, spec):
    plan = plan_on_line(lambda w, average: (w * 2, average + w), X, X, in_specs=spec, donate_argnums=donated)
    for make in (lambda: plan.shard(X)[0], lambda: plan.shard(X)[0], lambda: jnp.array(X)):
        x = make()
        assert_close(plan(x, x), (X * 2, X * 2))
    assert_close(plan(*plan.shard(*[jnp.array(X)] * 2)), (X * 2, X * 2))


def test_other_shapes_are_refused_before_anything_is_donated(training):
    params, opt_state, batch = training.shard(*step_args())
    params, opt_state, _ = training(params, opt_state, batch)
    with pytest.raises(
        ap.PlanError, match=r"(?s)parallelize.*batch/x was planned as f32\[8,16\] but is f32\[4,16\].*/y"
    ):
        training(params, opt_state, {"x": X[:4], "y": X.astype(np.int32)})
    with pytest.raises(ap.PlanError, match=r"takes 3 arguments.*not 2"):
        training(params, opt_state)
    with pytest.raises(ap.PlanError, match=r"ShapeDtypeStruct.*lower"):
        training(*training.abstract_args)
    with pytest.raises(ap.PlanError, match=r"by position.*parallelize"):
        training(params, opt_state, batch=batch)
    assert not params["up"].is_deleted()


def test_static_arguments():
    def scaled(mode, x):
        return x * {"double": 2, "triple": 3}[mode]

    for in_specs in ((None, P("x")), (P("x"),)):
        plan = plan_on_line(scaled, "double", X, static_argnums=0, in_specs=in_specs, donate_argnums=1)
        assert plan.in_specs == (None, ap.DistSpec(plan.mesh, [0, -1]))
    assert_close(plan(*plan.shard("double", X)), X * 2)
    assert plan.abstract_args[0] == "double"
    with pytest.raises(ap.PlanError, match="mode is static"):
        plan("triple", X)


def test_init_is_born_sharded_with_the_same_bits(training):
    state = training.init(init_state, jax.random.key(3))
    assert_close(state, jax.jit(init_state)(jax.random.key(3)), tolerance=0)
    assert jax.tree.map(lambda leaf: leaf.sharding, state) == training.in_shardings[:2]
    adam = state[1][0]
    assert adam.mu["up"].addressable_shards[0].data.size == adam.mu["up"].size // 8
    assert adam.count.is_fully_replicated
    assert np.isfinite(training(*state, step_args()[2])[2])


def test_init_may_give_the_first_argument_alone_and_take_python_values(training):
    params = training.init(lambda width, w: {"up": jnp.ones((16, width)), "down": jnp.tile(w, (2, 1))}, 32, W)
    assert jax.tree.map(lambda leaf: leaf.sharding, params) == training.in_shardings[0]


def test_init_says_which_leaves_differ(training):
    with pytest.raises(ap.PlanError, match=r"(?s)params/up was planned as f32\[16,32\].*params/down is missing"):
        training.init(lambda: ({"up": jnp.ones(3)},))


def test_shard_places_leading_arguments_and_leaves_placed_ones_alone(training):
    (params,) = training.shard(step_args()[0])
    assert jax.tree.map(lambda leaf: leaf.sharding, params) == training.in_shardings[0]
    assert training.shard(params)[0]["up"] is params["up"]
    with pytest.raises(ap.PlanError, match="not 4"):
        training.shard(*step_args(), X)


def test_abstract_args_and_lower_need_no_data():
    plan = plan_on_grid(layer, f32(16, 32), f32(8, 16))
    assert jax.tree.map(lambda leaf: leaf.sharding, plan.abstract_args) == plan.in_shardings
    assert plan.in_shardings == jax.tree.map(lambda spec: spec.sharding(), plan.in_specs)
    assert plan_on_grid(layer, *plan.abstract_args).in_specs == plan.in_specs
    backwards = jax.devices()[::-1]
    assert list(plan.lower(backwards).compile().output_shardings.mesh.devices.flat) == backwards


@pytest.fixture(scope="module")
def inner():
    return plan_on_grid(layer, W, X, donate_argnums=1)


def test_inside_jit_and_scan(inner):
    def twice(fn):
        return lambda w, x: lax.scan(lambda h, _: (fn(w, h), None), x, length=2)[0]

    assert is_split(inner.out_specs)
    assert_close(jax.jit(inner)(W, X), layer(W, X))
    assert_close(jax.jit(twice(inner))(W, X), twice(layer)(W, X))
    assert_close(twice(inner)(*inner.shard(W, X)), twice(layer)(W, X))
    assert jax.eval_shape(inner, W, X).shape == X.shape


def test_inside_jit_on_constants_alone(inner):
    fresh = plan_on_grid(layer, W, X)
    assert_close(jax.jit(lambda: fresh(W, X))(), layer(W, X))
    assert_runs_like_jit(fresh, layer, W, X)
    inner(W, X)
    w, x = inner.shard(W, X)
    assert_close(jax.jit(lambda: inner(w, x))(), layer(W, X))
    assert not x.is_deleted()


def test_under_vmap(inner):
    xs = normal(3, 8, 16)
    assert_close(jax.vmap(inner, (None, 0))(W, xs), layer(W, xs))


def test_inside_another_plan(inner):
    assert_runs_like_jit(plan_on_grid(lambda w, x: inner(w, x), W, X), layer, W, X)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_differentiating_through_a_plan_is_an_error(inner, wrap):
    with pytest.raises(ap.PlanError, match="take the gradient inside"):
        jax.grad(wrap(lambda w: inner(w, X).sum()))(W)


def test_a_plan_that_the_gradient_does_not_pass_through_is_fine(inner):
    gradient = jax.grad(lambda a: (a * inner(lax.stop_gradient(a * W), X)).sum())(1.0)
    assert_close(gradient, layer(W, X).sum())
