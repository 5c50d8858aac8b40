"""Which leaves of a tree count towards a norm, and which of them can meet in one computation."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from autopar.errors import SpecError, listing
from autopar.optim.axes import leaf_paths, per_leaf

Tied = Sequence[Sequence[str]]


def selected(tree: Any, mask: Any, kind: type) -> list[int]:
    """The positions of the leaves that `mask` keeps, and whose dtype is of `kind`."""
    leaves = jax.tree.leaves(tree)
    # An Equinox module of booleans is callable, but is a tree all the same.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(tree)
    flags = per_leaf(True if mask is None else mask, tree, "mask")
    problems = []
    for path, leaf, flag in zip(leaf_paths(tree), leaves, flags, strict=True):
        if not isinstance(flag, bool | np.bool_):
            problems.append(f"{path}: its mask is {flag!r}; use a Python bool, True to include the leaf")
        elif flag and not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex):
            problems.append(f"{path}: it is a {type(leaf).__name__}, not an array; leave it out with mask=")
    if problems:
        raise SpecError(listing("cannot take the norm of the tree", problems))
    return [i for i, leaf in enumerate(leaves) if flags[i] and jnp.issubdtype(jax.typeof(leaf).dtype, kind)]


def without_copies(positions: Sequence[int], tree: Any, tied: Tied) -> list[int]:
    """`positions`, with only the first from each group of paths in `tied`."""
    if not isinstance(tied, list | tuple) or not all(isinstance(group, list | tuple) for group in tied):
        raise SpecError(
            f"tied is a list of groups of leaf paths, such as [('first/embed', 'last/embed')]; got {tied!r}"
        )
    if not tied:
        return list(positions)
    position_of = {path: i for i, path in enumerate(leaf_paths(tree))}
    named = [path for group in tied for path in group]
    problems = [
        f"{path!r} is not a leaf; paths look like {list(position_of)[:3]}"
        for path in named
        if not isinstance(path, str) or path not in position_of
    ] or [f"{path!r} is named twice; merge its groups" for path in dict.fromkeys(named) if named.count(path) > 1]
    if problems:
        raise SpecError(listing("cannot use tied", problems))
    kept = set(positions)
    for group in tied:
        kept.difference_update([position_of[path] for path in group if position_of[path] in kept][1:])
    return sorted(kept)


def by_mesh(leaves: Sequence[Any]) -> list[list[int]]:
    """The positions of `leaves`, in groups that one `jit` accepts together."""
    groups: dict[Hashable, list[int]] = {}
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, jax.core.Tracer):
            return [list(range(len(leaves)))]
        groups.setdefault(_home(leaf), []).append(position)
    free = groups.pop(None, [])
    first, *others = list(groups.values()) or [[]]
    return [first + free, *others]


def _home(leaf: Any) -> Hashable:
    if not isinstance(leaf, jax.Array) or not leaf.committed:
        return None
    return leaf.sharding.mesh if isinstance(leaf.sharding, NamedSharding) else frozenset(leaf.sharding.device_set)
