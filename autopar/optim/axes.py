"""Which of the axes bound by `shard_map` or `pmap` split each leaf of a tree."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from autopar.errors import SpecError, listing
from autopar.mesh.dist_spec import DistSpec

_APART: ContextVar[frozenset[str]] = ContextVar("apart", default=frozenset())


def bound_axes() -> tuple[str, ...]:
    """The manual axes of the enclosing `shard_map` or `pmap`, in mesh order."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(name for name in mesh.axis_names if name in mesh.manual_axes)


def varying_axes(value: Any) -> frozenset[str]:
    """The axes over which JAX thinks that `value` may differ."""
    return jax.typeof(value).manual_axis_type.varying


@contextmanager
def ranks_apart(axes: Iterable[str]) -> Iterator[None]:
    """Within this, a value that varies along `axes` is each rank's own, not a block of a larger one."""
    token = _APART.set(_APART.get().union(axes))
    try:
        yield
    finally:
        _APART.reset(token)


def block_axes(value: Any) -> frozenset[str]:
    """The axes along which, to judge by its type, `value` is a block of a larger array."""
    return varying_axes(value) - _APART.get()


def tracks_varying() -> bool:
    """False under `pmap` and `check_vma=False`, where even an axis index is not marked as varying."""
    return all(axis in varying_axes(jax.lax.axis_index(axis)) for axis in bound_axes())


def leaf_paths(tree: Any) -> list[str]:
    """A name for each leaf, for messages."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    return [jax.tree_util.keystr(path, simple=True, separator="/") or "the array" for path in paths]


def per_leaf(prefix: Any, tree: Any, name: str) -> list[Any]:
    """The entry of the tree prefix `prefix` for each leaf of `tree`. None is an entry too."""
    structure: Any
    entries, structure = jax.tree.flatten(prefix, is_leaf=lambda entry: entry is None)
    try:
        subtrees = structure.flatten_up_to(tree)
    except (TypeError, ValueError) as error:
        raise SpecError(
            f"{name} is not a prefix of the tree; give one entry for all leaves, or one per subtree or leaf. "
            f"{name} has the structure {structure}, and the tree has {jax.tree.structure(tree)}"
        ) from error
    return [entry for entry, subtree in zip(entries, subtrees, strict=True) for _ in jax.tree.leaves(subtree)]


def split_axes(tree: Any, specs: Any = None) -> list[tuple[str, ...]]:
    """For each leaf, the bound axes that split it, in mesh order.

    `specs` is a tree prefix. Where it is None, a leaf is split over the axes that it varies over.
    """
    bound, leaves = bound_axes(), jax.tree.leaves(tree)
    if not bound or not leaves:
        return [()] * len(leaves)
    given, paths = per_leaf(specs, tree, "specs"), leaf_paths(tree)
    unknown = [path for path, spec in zip(paths, given, strict=True) if spec is None]
    if unknown and not tracks_varying():
        which = "the leaves" if specs is None else ", ".join(unknown)
        raise SpecError(
            f"under pmap or check_vma=False, JAX does not record which of the axes {bound} split {which}; "
            f"pass specs=, with P() for a leaf that is replicated and P({bound[0]!r}) for one that is split"
        )
    result, problems = [], []
    for path, leaf, spec in zip(paths, leaves, given, strict=True):
        try:
            names = _inferred(leaf) if spec is None else _named_by(spec)
        except SpecError as error:
            problems.append(f"{path}: {error}")
        else:
            result.append(tuple(axis for axis in bound if axis in names))
    if problems:
        raise SpecError(listing("cannot tell how the leaves are split", problems))
    return result


def _inferred(leaf: Any) -> frozenset[str]:
    if pending := jax.typeof(leaf).manual_axis_type.unreduced:
        raise SpecError(f"it has a sum pending over {sorted(pending)}; finish that with psum first")
    return block_axes(leaf)


def _named_by(spec: Any) -> frozenset[str]:
    if isinstance(spec, NamedSharding):
        spec = spec.spec
    if not isinstance(spec, DistSpec | PartitionSpec):
        raise SpecError(f"a spec is a DistSpec, PartitionSpec or NamedSharding, not {spec!r}; write P('dp') or P()")
    if spec.partial if isinstance(spec, DistSpec) else spec.unreduced:
        raise SpecError(f"{spec} has a sum pending; finish that with psum first, and drop it from the spec")
    entries = (spec.partition_spec if isinstance(spec, DistSpec) else spec).partitions
    if any(entry is PartitionSpec.UNCONSTRAINED for entry in entries):
        raise SpecError(f"{spec} leaves a dimension open; name its axes, or write None if it is whole")
    names = {name for entry in entries if entry for name in (entry if isinstance(entry, tuple) else (entry,))}
    known = jax.sharding.get_abstract_mesh().axis_names
    if strangers := [name for name in names if name not in known]:
        raise SpecError(f"{spec} names {sorted(strangers, key=str)}, but the axes here are {known}; use those")
    return frozenset(names)
