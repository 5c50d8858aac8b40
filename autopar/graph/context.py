"""What JAX's context says at the moment of a call."""

from __future__ import annotations

from collections.abc import Hashable

import jax
from jax.extend.core import get_opaque_trace_state
from jax.sharding import AbstractMesh, Mesh

from autopar.errors import PlanError

with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether the caller is inside `jit`, `grad`, `scan` or the like, even if it holds no tracer."""
    return get_opaque_trace_state() != _TOP_LEVEL


def enclosing_mesh() -> Mesh | AbstractMesh | None:
    """The mesh of an enclosing `jax.set_mesh`, with its devices if it has any."""
    if (abstract := jax.sharding.get_abstract_mesh()).empty:
        return None
    try:
        with jax.core.eval_context():  # `get_mesh` refuses to answer under a trace
            concrete = jax.sharding.get_mesh()
    except ValueError:  # or inside `shard_map`
        return abstract
    return concrete if concrete.shape_tuple == abstract.shape_tuple else abstract


def refuse_manual_axes() -> None:
    if jax.sharding.get_abstract_mesh().manual_axes:
        raise PlanError(
            "a plan places whole arrays, so it cannot be used inside shard_map or pmap; "
            "put the shard_map inside the function that you plan"
        )


def trace_settings() -> Hashable:
    """The settings under which one function and its arguments trace to different programs."""
    names = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl")
    return (enclosing_mesh(), *(getattr(jax.config, name) for name in names))
