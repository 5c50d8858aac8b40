"""The axes that a collective runs over, and whether JAX types a value as differing along them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from autopar.errors import SpecError
from autopar.optim.axes import bound_axes, varying_axes

Axes = str | Sequence[str]


def axis_names(axes: Axes) -> tuple[str, ...]:
    """`axes` as a tuple of distinct names, which need not be bound yet."""
    names = tuple(axes) if isinstance(axes, tuple | list) else (axes,)
    if not all(isinstance(name, str) for name in names):
        raise SpecError(f"axes must be a mesh axis name or a tuple of names, not {axes!r}")
    if len(set(names)) < len(names):
        raise SpecError(f"axes {axes!r} name an axis twice")
    return tuple(map(str, names))


def is_bound(name: str) -> bool:
    try:
        lax.axis_size(name)
    except NameError:
        return False
    return True


def bound_names(axes: Axes) -> tuple[str, ...]:
    """`axes` as a tuple of names that a collective can run over here."""
    names = axis_names(axes)
    if unbound := [name for name in names if not is_bound(name)]:
        present = list(bound_axes())
        raise SpecError(f"axes {unbound} are not bound here, only {present}: call this inside shard_map or pmap")
    return names


def rank_count(axes: Iterable[str]) -> int:
    return math.prod(lax.axis_size(name) for name in axes)


def invariant_axes(x: Any, axes: Iterable[str]) -> tuple[str, ...]:
    """Those of `axes` along which JAX knows `x` to be the same. There are none where it does not keep track."""
    return tuple(name for name in axes if name not in varying_axes(x) and name in varying_axes(lax.axis_index(name)))


def vary(x: Any, axes: Iterable[str]) -> jax.Array:
    """`x`, typed as varying along `axes`. Unlike `lax.pcast`, it accepts a value that already does."""
    x = jnp.asarray(x)
    missing = invariant_axes(x, axes)
    return lax.pcast(x, missing, to="varying") if missing else x


def per_rank(params: Any, axes: Axes) -> Any:
    """Marks parameters as each rank's own, so that their gradient is that rank's own too.

    Under `check_vma=True`, JAX sums the gradient of a replicated parameter inside `jax.grad`, a leaf at a time.
    Differentiating with respect to this function's result leaves that communication to `sync_gradients`,
    `accumulate_gradients` or `local_sgd`. It moves no data, and does nothing under `check_vma=False` or `pmap`.

        grads = jax.grad(loss_fn)(per_rank(params, "dp"), batch)
    """
    names = bound_names(axes)
    return jax.tree.map(lambda leaf: vary(leaf, names), params)
