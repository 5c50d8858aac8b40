"""Fusing and splitting the query, key and value weights, and the gate and up weights."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autopar.errors import CheckpointError
from autopar.mesh.layout import Shape
from autopar.mesh.process_mesh import is_int


class Weave(NamedTuple):
    """The fused dimension is `groups` runs, and each run holds so many equal units of every part in turn."""

    groups: int
    units: tuple[int, ...]
    axis: int
    what: str

    def widths(self, fused_shape: Shape) -> list[int]:
        """Of each part within one run."""
        if not is_int(self.axis) or not -len(fused_shape) <= self.axis < len(fused_shape):
            raise CheckpointError(f"shape {fused_shape} has no axis {self.axis!r} for {self.what}")
        count = self.groups * sum(self.units)
        if fused_shape[self.axis] % count:
            raise CheckpointError(
                f"axis {self.axis} of shape {fused_shape} does not divide into the {count} equal pieces of {self.what}"
            )
        return [units * fused_shape[self.axis] // count for units in self.units]

    def part_shapes(self, fused_shape: Shape) -> list[Shape]:
        return [self.resized(fused_shape, self.groups * width) for width in self.widths(fused_shape)]

    def fused_shape(self, parts: Sequence[Any]) -> Shape:
        shapes, dtypes = [tuple(part.shape) for part in parts], {str(part.dtype) for part in parts}
        if len(dtypes) > 1:
            raise CheckpointError(f"the parts of {self.what} have the dtypes {sorted(dtypes)}; cast them to one")
        if all(is_int(self.axis) and -len(shape) <= self.axis < len(shape) for shape in shapes):
            fused = self.resized(shapes[0], sum(shape[self.axis] for shape in shapes))
            if fused[self.axis] % (self.groups * sum(self.units)) == 0 and self.part_shapes(fused) == shapes:
                return fused
        raise CheckpointError(f"shapes {shapes} do not divide along axis {self.axis!r} into {self.what}")

    def resized(self, shape: Shape, *sizes: int) -> Shape:
        axis = self.axis % len(shape)
        return (*shape[:axis], *sizes, *shape[axis + 1 :])

    def fuse(self, parts: Sequence[Any]) -> Any:
        parts = [_as_array(part) for part in parts]
        shape = self.fused_shape(parts)
        runs = [p.reshape(self.resized(shape, self.groups, w)) for p, w in zip(parts, self.widths(shape), strict=True)]
        join: Any = jnp.concatenate if any(isinstance(part, jax.Array) for part in parts) else np.concatenate
        return join(runs, self.axis % len(shape) + 1).reshape(shape)

    def split(self, fused: Any) -> tuple[Any, ...]:
        fused = _as_array(fused)
        widths, shapes = self.widths(fused.shape), self.part_shapes(fused.shape)
        runs = fused.reshape(self.resized(fused.shape, self.groups, sum(widths)))
        before = (slice(None),) * (self.axis % fused.ndim + 1)
        spans = pairwise([0, *accumulate(widths)])
        return tuple(runs[(*before, slice(*span))].reshape(shape) for span, shape in zip(spans, shapes, strict=True))


def _as_array(array: Any) -> Any:
    return array if isinstance(array, jax.Array) else np.asarray(array)


def qkv_weave(num_heads: int, num_kv_heads: int, axis: int) -> Weave:
    if not all(is_int(count) and count > 0 for count in (num_heads, num_kv_heads)) or num_heads % num_kv_heads:
        raise CheckpointError(
            f"num_heads ({num_heads!r}) must be a positive multiple of num_kv_heads ({num_kv_heads!r}), "
            "so that every key head serves as many query heads"
        )
    what = f"{num_heads} query heads with {num_kv_heads} key and value heads"
    return Weave(num_kv_heads, (num_heads // num_kv_heads, 1, 1), axis, what)


def gate_up_weave(axis: int) -> Weave:
    return Weave(1, (1, 1), axis, "a gate and an up weight")


def fuse_qkv(q: Any, k: Any, v: Any, num_heads: int, num_kv_heads: int, *, axis: int = -1) -> Any:
    """Joins along `axis`: for each key head its query heads, then the key, then the value.

    A split of the result by key heads then keeps every head with those that it works with.
    """
    return qkv_weave(num_heads, num_kv_heads, axis).fuse([q, k, v])


def split_qkv(fused: Any, num_heads: int, num_kv_heads: int, *, axis: int = -1) -> tuple[Any, ...]:
    """The `q, k, v` that `fuse_qkv` joined."""
    return qkv_weave(num_heads, num_kv_heads, axis).split(fused)


def fuse_gate_up(gate: Any, up: Any, *, axis: int = -1) -> Any:
    """Joins two weights of one shape along `axis`, the gate first."""
    return gate_up_weave(axis).fuse([gate, up])


def split_gate_up(fused: Any, *, axis: int = -1) -> tuple[Any, ...]:
    """The `gate, up` that `fuse_gate_up` joined."""
    return gate_up_weave(axis).split(fused)
