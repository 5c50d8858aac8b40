"""Exact work on the exponents of floats. Scaling by a power of two rounds nothing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def accumulator(leaves: Iterable[Any]) -> np.dtype:
    """float32, or float64 if a leaf is that precise."""
    wide = any(jax.typeof(leaf).dtype in (np.float64, np.complex128) for leaf in leaves)
    return np.dtype(np.float64 if wide else np.float32)


def real_parts(leaf: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    """Arrays of `dtype` whose squares sum to that of the leaf's magnitude."""
    parts = [leaf.real, leaf.imag] if jnp.iscomplexobj(leaf) else [leaf]
    return [part.astype(dtype) for part in parts]


def bits_of(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


def exponent_of(x: jax.Array) -> jax.Array:
    """floor(log2(x)) for x >= 0, clamped so that two to that power and its reciprocal are both normal."""
    info = jnp.finfo(x.dtype)
    return jnp.clip((bits_of(x) >> info.nmant) - (info.maxexp - 1), info.minexp, -info.minexp)


def power_of_two(exponent: jax.Array, dtype: np.dtype) -> jax.Array:
    info = jnp.finfo(dtype)
    return lax.bitcast_convert_type((exponent + (info.maxexp - 1)) << info.nmant, dtype)
