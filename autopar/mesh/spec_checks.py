"""Reads the ways in which users name mesh axes, and checks them against a mesh and a shape.

Messages start in lower case and stand alone, so that a caller can put a leaf's path in front.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from jax.sharding import PartitionSpec

from autopar.errors import SpecError
from autopar.mesh.layout import Axes, Shape, ways
from autopar.mesh.process_mesh import ProcessMesh, axis_index, is_int


def read_axes(mesh: ProcessMesh, entry: Any) -> Axes:
    """One axis or several, each by name or index."""
    axes = entry if isinstance(entry, list | tuple) else (entry,)
    for axis in axes:
        # Counting from the end would be ambiguous, as -1 means "not split".
        if is_int(axis) and axis < 0:
            raise SpecError(f"mesh axis {axis} is negative; use a name, or an index from 0 to {mesh.ndim - 1}")
    return tuple(axis_index(mesh, axis) for axis in axes)


def read_names(mesh: ProcessMesh, entry: Any) -> Axes:
    """An entry of a shard spec or `PartitionSpec`: None, a name, or several names."""
    names = () if entry is None else entry if isinstance(entry, list | tuple) else (entry,)
    if not all(isinstance(name, str) for name in names):
        raise SpecError(
            f"spec entry {entry!r} does not name mesh axes; use None, or one or several of {list(mesh.dim_names)}"
        )
    return read_axes(mesh, names)


def padded_entries(spec: PartitionSpec, ndim: int) -> tuple[Any, ...]:
    """An entry per dimension. As in JAX, dimensions past the end of `spec` are replicated."""
    entries = tuple(spec.partitions)
    if len(entries) > ndim:
        raise SpecError(
            f"{spec} has {len(entries)} entries, but the array has rank {ndim}; give at most one entry per dimension"
        )
    return entries + (None,) * (ndim - len(entries))


def check_used_once(mesh: ProcessMesh, dims: Sequence[Axes | None], partial: Axes = ()) -> None:
    """Axes of size 1 count too, or a spec would pass on one device and fail on more."""
    uses = [(axis, f"splits dimension {dim}") for dim, axes in enumerate(dims) for axis in axes or ()]
    first: dict[int, str] = {}
    for axis, use in uses + [(axis, "has a sum pending") for axis in partial]:
        if axis in first:
            second = "is repeated there" if use == first[axis] else use
            raise SpecError(
                f"mesh axis {mesh.dim_names[axis]!r} is used twice: it {first[axis]} and {second}; keep only one use"
            )
        first[axis] = use


def without_unit_axes(mesh: ProcessMesh, axes: Iterable[int]) -> Axes:
    return tuple(axis for axis in axes if mesh.shape[axis] > 1)


def checked_shape(mesh: ProcessMesh, dims: Sequence[Axes | None], shape: Sequence[int]) -> Shape:
    """`shape` as a tuple, if `dims` cut it into equal blocks."""
    if not isinstance(shape, list | tuple) or not all(is_int(size) and size >= 0 for size in shape):
        raise SpecError(f"a shape is a tuple of integers, none negative, such as x.shape; got {shape!r}")
    sizes = tuple(int(size) for size in shape)
    if len(sizes) != len(dims):
        raise SpecError(
            f"the spec is for rank {len(dims)}, but shape {sizes} has rank {len(sizes)}; give one entry per dimension"
        )
    uneven = [
        _uneven(mesh, dim, size, axes)
        for dim, (size, axes) in enumerate(zip(sizes, dims, strict=True))
        if axes and size % ways(axes, mesh.shape)
    ]
    if uneven:
        raise SpecError(f"{', and '.join(uneven)}; pad shape {sizes}, split another dimension, or leave it unsplit")
    return sizes


def _uneven(mesh: ProcessMesh, dim: int, size: int, axes: Axes) -> str:
    count, names = ways(axes, mesh.shape), tuple(mesh.dim_names[axis] for axis in axes)
    over = f"axis {names[0]!r} of size" if len(names) == 1 else f"axes {names} of total size"
    return (
        f"dimension {dim} has size {size}, which does not divide over mesh {over} {count} "
        f"(the next multiple is {size + -size % count})"
    )
