"""Random small programs on random meshes agree with one device, and send the predicted bytes."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax import lax

import autopar as ap
from autopar.program.steps import Reshard
from tests.runtime.assignments import check_plan, on_one_device, random_plan, searched_plan


def _rows(a):
    return (np.arange(len(a)) ** 2 + 1) % len(a)


# Each maps two matrices to one of the same shape, smoothly, so that rounding cannot flip a result.
OPERATIONS = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "tanh": lambda a, b: jnp.tanh(a) - b,
    "project": lambda a, b: a @ (b.T @ a) / a.size,
    "attend": lambda a, b: jax.nn.softmax(a @ b.T) @ b,
    "centre": lambda a, b: a - b.mean(0),
    "normalise": lambda a, b: a / jnp.sqrt(1 + jnp.mean(b * b)),
    "regroup": lambda a, b: a.T.reshape(a.shape) + b.reshape(2, -1)[::-1].reshape(a.shape),
    "rotate": lambda a, b: jnp.concatenate([a[:, 1:], b[:, :1]], 1),
    "gather": lambda a, b: a[_rows(a)] * b,
    "scatter": lambda a, b: a.at[_rows(a)].add(b),
    "mask": lambda a, b: jnp.where(jnp.tri(*a.shape, dtype=bool), a, b),
    "cumsum": lambda a, b: jnp.cumsum(a, 1) / a.shape[1] + b,
    "convolve": lambda a, b: lax.conv(a[:, None], b[:, None, :3], (1,), "SAME").mean(1),
}
WRAPPERS = {
    "plain": lambda f: f,
    "checkpoint": jax.checkpoint,
    "loop": lambda f: lambda a, b: lax.scan(lambda h, _: (f(h, b) / 2,) * 2, a, length=2)[1].sum(0),
    "layers": lambda f: lambda a, b: lax.scan(lambda h, w: (f(h, w) / 2, None), a, jnp.stack([b, a]))[0],
}

_instructions = st.tuples(st.sampled_from(["plain", *WRAPPERS]), st.sampled_from(list(OPERATIONS)), st.integers(0, 5))
_programs = st.lists(_instructions, min_size=2, max_size=4)
_shapes = st.sampled_from([(8, 4), (4, 8), (6, 12), (12, 3), (8, 8)])


@st.composite
def _meshes(draw):
    shape = draw(st.sampled_from([(2, 2), (2, 4), (3, 2), (2, 2, 2), (8,), (2, 1, 3)]))
    return ap.ProcessMesh(np.reshape(draw(st.permutations(range(8)))[: math.prod(shape)], shape))


def step_of(program, differentiate):
    def model(params, batch):
        values = [*params, batch]
        for wrapper, name, other in program:
            values.append(WRAPPERS[wrapper](OPERATIONS[name])(values[-1], values[other % len(values)]))
        return jnp.sin(values[-1] + params[0]).mean(), values[-2]

    def step(params, batch):
        results, gradients = jax.value_and_grad(model, has_aux=True)(params, batch)
        return [p - batch.size * g for p, g in zip(params, gradients, strict=True)], results

    return step if differentiate else model


def assert_every_reshard_is_read(routine):
    read = {*routine.outputs, *(buffer for step in routine.steps for buffer in step.inputs)}
    for step in routine.steps:
        assert not isinstance(step, Reshard) or step.outputs[0] in read
        for body in getattr(step, "bodies", ()):
            assert_every_reshard_is_read(body)


def check_program(program, differentiate, shape, mesh, seed):
    """Checks a random and a searched plan, and says of each whether its traffic was predicted exactly."""
    *params, batch = np.random.default_rng(seed).normal(0, 0.5, (3, *shape)).astype(np.float32)
    step = step_of(program, differentiate)
    wanted = on_one_device(step, params, batch)
    for plan in random_plan(step, params, batch, mesh=mesh, seed=seed), searched_plan(step, params, batch, mesh=mesh):
        assert_every_reshard_is_read(plan._program.main)
        measured = check_plan(plan, (params, batch), wanted)
        assert measured.wire_bytes <= plan.cost.wire_bytes + 1e-6
        assert measured.flops <= plan.cost.flops
        yield measured.wire_bytes == pytest.approx(plan.cost.wire_bytes)


@pytest.mark.parametrize("examples", [3, pytest.param(24, marks=pytest.mark.exhaustive)])
def test_random_programs(examples):
    exact = []

    # Shrinking would compile hundreds of programs.
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(_programs, st.sampled_from([True, True, False]), _shapes, _meshes(), st.integers(0, 2**16))
    def check(program, differentiate, shape, mesh, seed):
        exact.extend(check_program(program, differentiate, shape, mesh, seed))

    check()
    # XLA sometimes sends less: it folds constant indices and merges repeated work before it partitions.
    assert np.mean(exact) >= 0.75
