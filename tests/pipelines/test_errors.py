"""Bad input names its cause."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.pipelines.checking import BATCH, LAYERS, draw, error, mesh_of, unrolled
from tests.workloads import FREE_LINKS

MESH = mesh_of(pp=2, dp=2)


def piped(loss_fn=unrolled, optimizer=None, params=LAYERS, batch=BATCH, **options):
    options = {"mesh": MESH, "microbatches": 2, "hardware": FREE_LINKS} | options
    return ap.pipeline(loss_fn, optimizer or optax.sgd(0.1), params, batch, **options)


def pinned_over_stages(params, batch):
    return unrolled(params, batch | {"x": ap.shard_tensor(batch["x"], MESH, P("pp"))})


def mapped(params, batch):
    return unrolled(params, jax.shard_map(lambda x: x, mesh=MESH.to_jax(), in_specs=P("dp"), out_specs=P("dp"))(batch))


def with_reference(params, batch):
    shift = jax.new_ref(jnp.ones(4))
    return error(ap.stage_boundary(batch["x"] @ params[0]) @ params[1] + shift[...], batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"microbatches": 3}, "3 microbatches do not divide the batch of 8 rows; use 2 or 4"),
        ({"microbatches": 0}, "microbatches is a whole number, at least 1, not 0"),
        ({"chunks": 1.5}, "chunks is a whole number"),
        ({"mesh": mesh_of(pp=5)}, "5 stages need 4 cuts, but the loss function has 3 places to cut"),
        ({"chunks": 3}, "2 stages of 3 chunks need 5 cuts"),
        ({"chunks": 2, "microbatches": 1}, "interleaved schedule is impossible for 1 microbatches on 2 stages"),
        ({"chunks": 2, "microbatches": None, "mesh": mesh_of(pp=3)}, "multiple of 3 microbatches and none divides"),
        ({"schedule": "zb"}, "there is no schedule 'zb'"),
        ({"schedule": [[("forward", 0)]], "mesh": 2}, "pass a mesh and not a count"),
        ({"activations": "drop"}, "activations is one of auto, keep, recompute, offload, not 'drop'"),
        ({"mesh": mesh_of(stage=2)}, "'pp'"),
        ({"mesh": 0}, "at least one device"),
        ({"batch": BATCH | {"y": BATCH["y"][:4]}}, "(?s)must agree.*batch/x has 8 rows.*batch/y has 4 rows"),
        ({"params": [*LAYERS, jnp.arange(2)]}, r"floating-point arrays.*params/4 is i32\[2\]"),
        ({"optimizer": optax.sgd}, "an optax optimizer, not a function"),
        ({"loss_fn": lambda p, b: b["x"] @ p[0]}, r"one floating-point scalar, not a f32\[4,4\]"),
        ({"loss_fn": lambda p, b: (unrolled(p, b), 1)}, "pass has_aux=True"),
        ({"has_aux": True}, r"must return a pair \(loss, aux\)"),
        ({"loss_fn": lambda p, b: error(b["x"].reshape(8, 4), b)}, "fails on a microbatch of 4 rows"),
        ({"loss_fn": lambda p, b, key: 0.0}, "after the batch"),
        ({"param_specs": P("pp")}, "cannot name the axis 'pp'"),
        ({"loss_fn": pinned_over_stages}, r"test_errors.py:\d+: .*cannot name the axis 'pp'"),
        ({"loss_fn": mapped}, r"test_errors.py:\d+: .*shard_map"),
        ({"batch_specs": P("dp"), "microbatches": 8}, "batch/x: .*1"),
        ({"batch_specs": P("dp"), "mesh": 4}, "pass that mesh and not a count"),
        ({"loss_fn": jax.checkpoint(unrolled)}, "most of the work is in one jax.checkpoint call"),
        ({"loss_fn": with_reference}, "a mutable array reference would cross"),
        ({"optimizer": optax.lbfgs()}, "a pipeline can give it nothing else.*value_fn"),
        ({"params": draw(6, 4, 4), "param_specs": P("dp")}, r"params\[0:3\] is one stage's share of a stack"),
        ({"memory_limit": 64}, r"(?s)stage \d: no plan fits in 64 B per device"),
    ],
)
def test_what_cannot_be_pipelined_is_refused(options, message):
    with pytest.raises(ap.AutoparError, match=message):
        piped(**options)


def test_a_bad_call_is_refused_and_the_state_survives():
    pipe = piped()
    state = pipe.init(LAYERS)
    for call, message in [
        (
            lambda: pipe(state, jax.tree.map(lambda x: x[:4], BATCH)),
            r"batch/x was planned as f32\[8,4\] but is f32\[4,4\]",
        ),
        (lambda: pipe(state, BATCH, 1.0), "made for 0 arguments after the batch, not 1"),
        (lambda: pipe(state, jax.eval_shape(lambda: BATCH)), "batch/x is a ShapeDtypeStruct"),
        (lambda: pipe(LAYERS, BATCH), "not this pipeline's state"),
        (lambda: pipe.init(LAYERS[:3]), "params/3 is missing"),
        (lambda: pipe.init(LAYERS, ()), "pass opt_state= by name"),
        (lambda: jax.jit(pipe)(state, BATCH), "cannot be used under jit"),
        (lambda: pipe.explain(2), "no stage 2; the stages are numbered from 0 to 1"),
        (lambda: pipe.stage_of(9), "9"),
    ]:
        with pytest.raises(ap.AutoparError, match=message):
            call()
    assert pipe(state, BATCH)[1] == pytest.approx(float(unrolled(LAYERS, BATCH)), rel=1e-5)
