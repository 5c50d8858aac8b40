"""Averages gradients over data-parallel ranks, in fused buckets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from autopar.errors import SpecError, listing
from autopar.optim.axes import leaf_paths
from autopar.optim.buckets import BUCKET_BYTES, check_count, map_buckets, replica_axes
from autopar.optim.reductions import divided_sum
from autopar.optim.slices import as_rows
from autopar.optim.varying import Axes, bound_names, invariant_axes, rank_count, vary


def sync_gradients(
    grads: Any,
    axes: Axes,
    *,
    specs: Any = None,
    scatter: bool = False,
    bucket_bytes: int = BUCKET_BYTES,
    upcast: bool = True,
) -> Any:
    """Turns the gradient of each rank's own loss into the gradient of their mean, inside `shard_map` or `pmap`.

        grads = sync_gradients(jax.grad(loss_fn)(per_rank(params, "dp"), batch), "dp")

    Args:
        grads: The gradient of this rank's loss, which must not itself be averaged over `axes`.
        axes: The axes along which ranks see different data.
        specs: The parameters' specs, as a tree prefix; needed if one of `axes` splits a leaf. The leaf is not sent
            along that axis, but is still divided by its size: the backward pass has summed every rank's share into it.
        scatter: Reduce-scatter, so that each rank keeps only its slice; see `slice_parameters`.
        bucket_bytes: The most that a bucket holds, in the leaves' own dtype. A larger leaf goes alone.
        upcast: Send half-precision leaves as float32. False halves their traffic, and adds in half precision.

    Returns:
        The same dtypes, and without `scatter` the same shapes, typed as invariant along the axes summed over.

    Raises:
        SpecError: If JAX has already reduced a gradient over one of `axes`; see `per_rank`.
    """
    check_count("bucket_bytes", bucket_bytes, 0)
    names = bound_names(axes)
    leaves, structure = jax.tree.flatten(own_gradients(grads, names))
    over, count = replica_axes(grads, names, specs), rank_count(names)
    if not scatter:
        return jax.tree.unflatten(structure, bucketed_mean(leaves, over, bucket_bytes, count=count, upcast=upcast))

    def reduce_scatter(bucket: jax.Array, along: tuple[str, ...]) -> jax.Array:
        return divided_sum(bucket, lambda x: lax.psum_scatter(x, along) if along else x[0], count, upcast)

    rows = [as_rows(leaf, along) for leaf, along in zip(leaves, over, strict=True)]
    return jax.tree.unflatten(structure, map_buckets(reduce_scatter, rows, over, bucket_bytes))


def bucketed_mean(
    leaves: Sequence[jax.Array],
    axes: Sequence[tuple[str, ...]],
    bucket_bytes: int,
    *,
    count: int | None = None,
    upcast: bool = True,
) -> list[jax.Array]:
    """Each leaf summed over its own axes, and divided by `count` or else by the number of ranks summed."""

    def mean(bucket: jax.Array, along: tuple[str, ...]) -> jax.Array:
        return divided_sum(bucket, lambda x: lax.psum(x, along), count or rank_count(along), upcast)

    flat = [vary(leaf, along).ravel() for leaf, along in zip(leaves, axes, strict=True)]
    means = map_buckets(mean, flat, axes, bucket_bytes)
    return [x.reshape(leaf.shape) for x, leaf in zip(means, leaves, strict=True)]


def own_gradients(grads: Any, axes: tuple[str, ...]) -> Any:
    """`grads` as arrays that vary along `axes`, having checked that nothing has reduced them yet."""
    named = list(zip(leaf_paths(grads), jax.tree.leaves(grads), strict=True))
    if problems := [f"{name} is {kind}" for name, leaf in named if (kind := _unless_float(leaf))]:
        raise SpecError(listing("gradients must be floating-point arrays; put None in place of the rest", problems))
    # An invariant gradient is the ranks' sum or their mean, depending on the loss, and no type says which.
    several = [name for name in axes if lax.axis_size(name) > 1]
    if problems := [f"{name} over {done}" for name, leaf in named if (done := invariant_axes(leaf, several))]:
        summary = (
            "JAX has already reduced some gradients, as it does for replicated parameters under check_vma=True; "
            f"take the gradient at optim.per_rank(params, {axes}) instead"
        )
        raise SpecError(listing(summary, problems))
    return jax.tree.map(lambda leaf: vary(leaf, axes), grads)


def _unless_float(leaf: Any) -> str | None:
    """What `leaf` is, if it cannot be a gradient."""
    try:
        dtype = jax.typeof(leaf).dtype
    except TypeError:
        return type(leaf).__name__
    return None if jnp.issubdtype(dtype, jnp.inexact) else str(dtype)
