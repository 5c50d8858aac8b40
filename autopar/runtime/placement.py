"""Putting arrays on a mesh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from autopar.errors import SpecError
from autopar.mesh.dist_spec import DistSpec
from autopar.mesh.pins import resolve_pin
from autopar.mesh.process_mesh import MeshLike, abstract_mesh, as_process_mesh


def shard_tensor(x: Any, mesh: MeshLike, spec: DistSpec | PartitionSpec | NamedSharding | Sequence[Any]) -> Any:
    """Places an array on a mesh or, inside traced code, pins that value and its gradient.

    Args:
        x: An array.
        mesh: The mesh whose axes `spec` names.
        spec: A spec, or a list with an axis name or None per dimension, such as `["dp", None]`.
    """
    process_mesh = as_process_mesh(mesh)
    if isinstance(spec, list | tuple):
        spec = DistSpec.from_shard_spec(process_mesh, spec)
    if not hasattr(x, "shape") and not np.isscalar(x):
        raise SpecError(f"shard_tensor takes one array, not a {type(x).__name__}; use jax.tree.map for a tree")
    pin = resolve_pin(spec, process_mesh, np.shape(x))
    entries = [
        PartitionSpec.UNCONSTRAINED if axes is None else tuple(process_mesh.dim_names[a] for a in axes) or None
        for axes in pin
    ]
    if isinstance(x, jax.core.Tracer):
        # Planning needs no devices, but a plain `jit` needs to be told which they are.
        present = max(process_mesh.process_ids) < jax.device_count()
        jax_mesh = process_mesh.to_jax() if present else abstract_mesh(process_mesh)
        return lax.with_sharding_constraint(x, NamedSharding(jax_mesh, PartitionSpec(*entries)))
    entries = [None if entry is PartitionSpec.UNCONSTRAINED else entry for entry in entries]
    return place([x], [NamedSharding(process_mesh.to_jax(), PartitionSpec(*entries))])[0]


def place(leaves: Sequence[Any], shardings: Sequence[NamedSharding]) -> list[jax.Array]:
    """Moves the leaves that are not yet in place. Across processes, a NumPy leaf is the global value."""

    def one(leaf: Any, sharding: NamedSharding) -> jax.Array:
        if isinstance(leaf, jax.Array) and leaf.sharding == sharding:
            return leaf
        if isinstance(leaf, np.ndarray) and not sharding.is_fully_addressable:
            return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)
        return jax.device_put(leaf, sharding)

    return [one(leaf, sharding) for leaf, sharding in zip(leaves, shardings, strict=True)]
