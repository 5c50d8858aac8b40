"""`clip_by_global_norm`: its values, its place among optax's combinators, and its communication."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import autopar as ap
from autopar.optim import clip_by_global_norm
from benchmarks.clipping import report_clipping
from tests.optim.norm_cases import SPECS, bits, mesh_of, mixed_tree, placed, true_norm, usual_collectives
from tests.workloads import FREE_LINKS


def clipper(limit=1.0, **options):
    """A function from gradients to the clipped ones and their norm."""
    clip = clip_by_global_norm(limit, **options)

    def run(grads):
        clipped, state = clip.update(grads, clip.init(grads))
        return clipped, state.norm

    return run


def mapped(run, specs, **options):
    return jax.shard_map(run, mesh=mesh_of(), in_specs=(specs,), out_specs=(specs, P()), **options)


def assert_clipped(result, grads, limit=1.0):
    clipped, norm = result
    assert_allclose(norm, true_norm(grads), rtol=1e-6)
    for new, old in zip(jax.tree.leaves(clipped), jax.tree.leaves(grads), strict=True):
        assert new.dtype == old.dtype
        expected = np.asarray(old, np.complex128) * (limit / true_norm(grads))
        assert_allclose(np.asarray(new, np.complex128), expected, rtol=max(1e-6, float(jnp.finfo(old.dtype).eps)))


def test_half_precision_does_not_overflow():
    assert bits(clipper()(np.full(4, 300, np.float16))) == bits((np.full(4, 0.5, np.float16), np.float32(600)))


@pytest.mark.exhaustive
def test_a_thousand_bfloat16_leaves():
    grads = [np.ones(1, jnp.bfloat16)] * 1000
    assert_clipped(clipper()(grads), grads)


@pytest.mark.parametrize(("value", "limit"), [(1e20, 1), (1e38, 1), (1e30, 1e-30), (1e-25, 1e-30), (1e-37, 0), (1, 0)])
def test_extreme_ratios(value, limit):
    grads = np.full(4, value, np.float32)
    assert_clipped(clipper(limit)(grads), grads, limit)
    assert_clipped(jax.jit(clipper(limit))(grads), grads, limit)


def test_mixed_dtypes_are_kept():
    with jax.enable_x64():
        grads = [np.full(3, 7, dtype) for dtype in (np.float16, jnp.bfloat16, np.float32, np.float64)]
        grads.append(np.full(3, 3 + 4j, np.complex64))
        result = clipper()(grads)
        assert_clipped(result, grads)
        assert result[1].dtype == np.float64


@pytest.mark.parametrize("limit", [5.0, np.inf, 10**12])
def test_below_the_limit_nothing_changes(limit):
    grads = [np.array([0.1, -0.0, 1e-7, 1e-39], dtype) for dtype in (np.float16, jnp.bfloat16, np.float32)]
    assert bits(clipper(limit)(grads)[0]) == bits(grads)


def test_zeros_and_empty_trees():
    assert bits(clipper(0)(np.zeros(4, np.float32))) == bits((np.zeros(4, np.float32), np.float32(0)))
    assert clipper()({}) == ({}, 0)


def test_integer_leaves_pass_through():
    grads = [np.float32([3, 4]), np.int32([7]), np.zeros(2, jax.dtypes.float0)]
    clipped, norm = clipper()(grads)
    assert norm == 5 and clipped[1] is grads[1] and clipped[2] is grads[2]


@pytest.mark.parametrize("limit", [-1, np.nan, np.float32(-1), "1", None, [1.0], True, optax.constant_schedule(1)])
def test_bad_limits(limit):
    with pytest.raises(ap.SpecError, match="max_norm is"):
        clip_by_global_norm(limit)


def test_a_traced_limit():
    run = jax.jit(lambda limit: clipper(limit)(np.float32([3, 4]))[0])
    assert_allclose([run(2.5), run(9.0), run(-1.0)], [[1.5, 2], [3, 4], [np.nan] * 2])


@pytest.mark.parametrize("mask", [{"w": True, "aux": False}, lambda tree: {name: name == "w" for name in tree}])
def test_a_mask_exempts_from_counting_and_scaling(mask):
    grads = {"w": np.float32([3, 4]), "aux": [np.float32([np.inf])]}
    clipped, norm = clipper(mask=mask)(grads)
    assert_clipped((clipped["w"], norm), grads["w"])
    assert bits(clipped["aux"]) == bits(grads["aux"])


@pytest.mark.parametrize("deterministic", [False, True])
def test_stages_on_sub_meshes_with_a_tied_weight(deterministic):
    first, last = mesh_of((2, 2)), mesh_of((1, 2), start=6)
    embed = np.full(4, 1.5, np.float32)
    grads = [placed({"embed": embed}, P("a"), first), placed({"head": embed, "w": np.full(4, 2.0)}, P("b"), last)]
    clipped, norm = clipper(4, tied=[("0/embed", "1/head")], deterministic=deterministic)(grads)
    assert norm == 5
    for new, old in zip(jax.tree.leaves(clipped), jax.tree.leaves(grads), strict=True):
        assert_allclose(new, 0.8 * old, rtol=1e-6)
        assert new.sharding.is_equivalent_to(old.sharding, 1)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shardings_are_kept_under_jit(kind):
    grads = placed(mixed_tree(), SPECS, mesh_of(kind=kind))
    result = jax.jit(clipper())(grads)
    assert_clipped(result, grads)
    assert all(result[0][name].sharding.is_equivalent_to(grads[name].sharding, 2) for name in grads)


def test_ones_split_eight_ways_without_jit():
    grads = np.ones(32, np.float32)
    assert_clipped(mapped(clipper(), P(("a", "b")))(grads), grads)


def test_pmap():
    split, whole = np.arange(8, dtype=np.float32), np.float32([3, 4])
    run = jax.pmap(clipper(specs=[P("i"), P()]), "i", in_axes=([0, None],), out_axes=([0, None], None))
    assert_clipped(run([split, whole]), [split, whole])


@pytest.mark.parametrize(("split_norm_comm", "count"), [(False, 1), (True, 2)])
def test_all_reduces_under_shard_map(split_norm_comm, count):
    grads, run = mixed_tree(), jax.jit(mapped(clipper(split_norm_comm=split_norm_comm), SPECS))
    assert_clipped(run(grads), grads)
    assert usual_collectives(run.lower(grads)) == [("all-reduce", "f32[]")] * count


def planned_collectives(dtypes, hardware):
    grads = [{name: np.tile(x, (8, 8)).astype(dtype) for name, x in mixed_tree().items()} for dtype in dtypes]
    plan = ap.plan(clipper(), grads, mesh=mesh_of(), hardware=hardware, in_specs=([SPECS] * len(grads),))
    assert_clipped(plan(grads), grads)
    return usual_collectives(plan.lower())


def test_one_all_reduce_inside_a_plan():
    assert planned_collectives([np.float16, np.float32], "tpu-v5p") == [("all-reduce", "f32[]")]


@pytest.mark.slow
def test_one_all_reduce_for_twenty_leaves_even_on_free_links():
    # On free links it also pays to scale a replicated leaf in parts, and to gather those.
    found = planned_collectives([np.float16, jnp.bfloat16, np.float32, np.float32], FREE_LINKS)
    assert [each for each in found if each[0] != "all-gather"] == [("all-reduce", "f32[]")]


def test_phases_are_named():
    text = jax.jit(mapped(clipper(), SPECS)).lower(mixed_tree()).compile().as_text()
    for phase in ("global_norm/.*local", "global_norm/.*all_reduce", "global_norm/.*rescale", ".*/scale"):
        assert re.search(f"clip_by_global_norm/{phase}/", text), phase


@pytest.mark.parametrize(
    "wrap",
    [
        lambda clip: optax.chain(clip(1.0), optax.sgd(0.1, momentum=0.9)),
        lambda clip: optax.masked(clip(1.0), {name: name != "rows" for name in SPECS}),
        lambda clip: optax.MultiSteps(clip(1.0), 2),
        lambda clip: optax.inject_hyperparams(clip)(optax.linear_schedule(1.0, 30.0, 3)),
        lambda clip: optax.apply_if_finite(clip(1.0), 3),
    ],
    ids=["chain", "masked", "MultiSteps", "inject_hyperparams", "apply_if_finite"],
)
def test_combinators_give_what_they_do_with_optax(wrap):
    grads = mixed_tree()

    def four_steps(optimizer):
        return jax.lax.scan(lambda state, _: optimizer.update(grads, state)[::-1], optimizer.init(grads), length=4)[1]

    ours, theirs = four_steps(wrap(clip_by_global_norm)), four_steps(wrap(optax.clip_by_global_norm))
    assert_allclose(jax.tree.leaves(ours), jax.tree.leaves(theirs), rtol=1e-5)


def test_an_overflow_on_one_device_skips_the_step_on_all():
    optimizer = optax.chain(clip_by_global_norm(1.0, specs=P("b")), optax.apply_if_finite(optax.sgd(1.0), 5))

    def step(scaled):
        grads = scaled.astype(np.float32) / 1024
        updates, state = optimizer.update(grads, optimizer.init(grads))
        return updates, state[0].norm

    run = jax.jit(mapped(step, P("b"), check_vma=False))
    assert bits(run(np.float16([2048] * 4))) == bits((np.float32([-0.5] * 4), np.float32(4)))
    updates, norm = run(np.float16([2048, 2048, np.inf, 2048]))
    assert norm == np.inf and updates.tolist() == [0] * 4


def test_the_benchmark_runs(capsys):
    report_clipping(leaves=3, sides=[8], rounds=1)
    assert "| 8x8 | default |" in capsys.readouterr().out


@pytest.mark.parametrize("deterministic", [False, True])
def test_stages_on_sub_meshes_under_an_ambient_mesh(deterministic):
    whole = ap.ProcessMesh.from_shape({"pp": 2, "dp": 4})
    stages = zip((1.5, 2.0), whole.split("pp"), strict=True)
    grads = [ap.shard_tensor(jnp.full(4, value), stage, ["dp"]) for value, stage in stages]
    clip = clip_by_global_norm(4.0, deterministic=deterministic)
    with jax.set_mesh(whole.to_jax()):
        updates, state = clip.update(grads, clip.init(grads))
    assert float(state.norm) == 5
    np.testing.assert_allclose(jax.device_get(updates), [[1.2] * 4, [1.6] * 4], rtol=1e-6)
