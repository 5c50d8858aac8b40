"""Fuses the leaves of a tree, so that one collective serves many."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from autopar.errors import SpecError
from autopar.optim.axes import split_axes, varying_axes

# Fusing copies a leaf twice, which pays only for small ones. XLA merges the larger collectives by itself.
BUCKET_BYTES = 2**20


def check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise SpecError(f"{name} must be an integer of at least {least}, not {value!r}")


def replica_axes(tree: Any, axes: tuple[str, ...], specs: Any) -> list[tuple[str, ...]]:
    """Per leaf, those of `axes` that do not split it.

    A spec of None splits nothing. Types cannot tell: a rank's own gradient varies just as a split one does.
    """
    if specs is None:
        return [axes] * len(jax.tree.leaves(tree))
    specs = jax.tree.map(lambda spec: PartitionSpec() if spec is None else spec, specs, is_leaf=lambda x: x is None)
    return [tuple(name for name in axes if name not in split) for split in split_axes(tree, specs)]


def assign_buckets(leaves: Sequence[jax.Array], axes: Sequence[tuple[str, ...]], bucket_bytes: int) -> list[list[int]]:
    """The indices of the leaves in each bucket. Neighbours stay together, as their gradients are ready together."""
    buckets: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}
    for index, (leaf, over) in enumerate(zip(leaves, axes, strict=True)):
        size = leaf.size * leaf.dtype.itemsize
        if size > bucket_bytes or not over:
            buckets.append([index])
            continue
        # Joining leaves that vary along different axes would type them all as varying along each.
        kind = (leaf.dtype, over, varying_axes(leaf))
        members, used = filling.get(kind, ([], 0))
        if not members or used + size > bucket_bytes:
            members, used = [], 0
            buckets.append(members)
        members.append(index)
        filling[kind] = members, used + size
    return buckets


def map_buckets(
    collective: Callable[[jax.Array, tuple[str, ...]], jax.Array],
    leaves: Sequence[jax.Array],
    axes: Sequence[tuple[str, ...]],
    bucket_bytes: int,
) -> list[jax.Array]:
    """Calls `collective(bucket, its axes)` on leaves joined along their last dimension, and parts the results."""
    results: dict[int, jax.Array] = {}
    for members in assign_buckets(leaves, axes, bucket_bytes):
        bucket = jnp.concatenate([leaves[i] for i in members], axis=-1)
        ends = np.cumsum([leaves[i].shape[-1] for i in members])
        # XLA rejects some collectives of no elements.
        padded = bucket if ends[-1] else jnp.pad(bucket, [(0, 0)] * (bucket.ndim - 1) + [(0, 1)])
        parts = jnp.split(collective(padded, axes[members[0]]), ends, axis=-1)[:-1]
        results.update(zip(members, parts, strict=True))
    return [results[i] for i in range(len(leaves))]
