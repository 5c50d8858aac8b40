"""Each rank's flat slice of a parameter, for an optimizer whose state is sharded."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from autopar.errors import SpecError, listing
from autopar.optim.axes import leaf_paths
from autopar.optim.buckets import BUCKET_BYTES, check_count, map_buckets, replica_axes
from autopar.optim.varying import Axes, bound_names, rank_count, vary


def _slice_length(leaf: Any, axes: tuple[str, ...]) -> int:
    return -(-leaf.size // rank_count(axes))


def as_rows(leaf: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """`leaf` with a row for each rank along `axes`, padded with zeros."""
    count, length = rank_count(axes), _slice_length(leaf, axes)
    return jnp.pad(leaf.ravel(), (0, count * length - leaf.size)).reshape(count, length)


def slice_parameters(params: Any, axes: Axes, *, specs: Any = None) -> Any:
    """This rank's slice of each leaf, laid out as `sync_gradients(..., scatter=True)` lays out its gradient.

    A leaf is flattened, padded with zeros, and cut into one slice for each rank along those of `axes` that `specs`
    do not split it over. Nothing is communicated.

        opt_state = optimizer.init(slice_parameters(params, "dp"))
    """
    leaves, structure = jax.tree.flatten(params)
    slices = [
        as_rows(vary(leaf, over), over)[lax.axis_index(over) if over else 0]
        for leaf, over in zip(leaves, replica_axes(params, bound_names(axes), specs), strict=True)
    ]
    return jax.tree.unflatten(structure, slices)


def gather_parameters(
    slices: Any, axes: Axes, *, like: Any, specs: Any = None, bucket_bytes: int = BUCKET_BYTES
) -> Any:
    """Undoes `slice_parameters`, with an all-gather for each bucket.

        params = gather_parameters(optax.apply_updates(own, updates), "dp", like=params)

    Args:
        slices: This rank's slices, of parameters, updates or gradients.
        axes: The axes that they were sliced over.
        like: The leaves before slicing, or `ShapeDtypeStruct`s of them. Only shapes are read.
        specs: The specs that they were sliced with.
        bucket_bytes: The most that a bucket holds once gathered.

    Returns:
        The shapes of `like` in the dtypes of `slices`, typed as invariant along the axes gathered over.
    """
    check_count("bucket_bytes", bucket_bytes, 0)
    names = bound_names(axes)
    leaves, structure = jax.tree.flatten(slices)
    expected: Any = jax.tree.structure(like)
    if expected != structure:
        raise SpecError(f"like must have the structure of slices, {structure}, not {expected}")
    wholes, over = [jax.typeof(leaf) for leaf in jax.tree.leaves(like)], replica_axes(like, names, specs)
    problems = [
        f"{path} has shape {jnp.shape(leaf)}, but {whole.shape} over {along} gives {wanted}"
        for path, leaf, whole, along in zip(leaf_paths(slices), leaves, wholes, over, strict=True)
        if jnp.shape(leaf) != (wanted := (_slice_length(whole, along),))
    ]
    if problems:
        raise SpecError(listing("pass the axes and specs that the slices were made with", problems))

    def gather(bucket: jax.Array, along: tuple[str, ...]) -> jax.Array:
        return lax.all_gather(bucket, along, to="invarying") if along else bucket

    leaves = [vary(leaf, along) for leaf, along in zip(leaves, over, strict=True)]
    rows = map_buckets(gather, leaves, over, bucket_bytes // rank_count(names))
    return jax.tree.unflatten(
        structure, [x.ravel()[: y.size].reshape(y.shape) for x, y in zip(rows, wholes, strict=True)]
    )
