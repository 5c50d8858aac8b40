"""A live tree as a `Source`, so that it is exported as a checkpoint is: a slab at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, final

import jax
import numpy as np
from jax.sharding import NamedSharding

from autopar.checkpoint.paths import flatten
from autopar.checkpoint.pieces import overlap, view_of
from autopar.checkpoint.source import Box, LeafInfo
from autopar.errors import CheckpointError, listing
from autopar.mesh.dist_spec import DistSpec


@final
class TreeSource:
    format = "tree"
    info: Any = None
    leaves: Mapping[str, LeafInfo]

    def __init__(self, tree: Any) -> None:
        paths, values, _ = flatten(tree)
        problems = [f"{path!r} {fault}" for path, value in zip(paths, values, strict=True) if (fault := _fault(value))]
        if problems:
            raise CheckpointError(listing("the tree cannot be exported", problems))
        self._arrays = dict(zip(paths, map(_as_array, values), strict=True))
        self.leaves = {path: _describe(array) for path, array in self._arrays.items()}

    def read(self, path: str, boxes: Sequence[Box], outs: Sequence[np.ndarray]) -> None:
        array = self._arrays[path]
        for box, out in zip(boxes, outs, strict=True):
            if isinstance(array, np.ndarray):
                out[...] = array[box]
                continue
            for held, shard in _unique_shards(array):
                if (part := overlap(box, held)) is None:
                    continue
                if shard.device.platform == "cpu":
                    view_of(out, box, part)[...] = view_of(np.asarray(shard.data), held, part)
                else:  # JAX keeps the host copy of an array for as long as the array lives, so fetch a passing one
                    view_of(out, box, part)[...] = np.asarray(view_of(shard.data, held, part).copy())

    def close(self) -> None:
        """The arrays are the caller's."""


def _fault(value: Any) -> str | None:
    if isinstance(value, jax.core.Tracer):
        return "is being traced; export outside jit"
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex):
        return f"is a {type(value).__name__}, not an array; leave it out"
    if isinstance(value, jax.Array):
        if value.is_deleted():
            return "has been deleted, or donated; export the newest state"
        if not (value.is_fully_addressable or value.is_fully_replicated):
            return "lies partly in other processes; use checkpoint.save, and export from that path in one process"
        if isinstance(value.sharding, NamedSharding) and value.sharding.spec.unreduced:
            return "has a sum pending; reduce it first"
    return None


def _as_array(value: Any) -> np.ndarray | jax.Array:
    if not isinstance(value, jax.Array):
        return np.asarray(value)
    return jax.random.key_data(value) if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) else value


def _describe(array: np.ndarray | jax.Array) -> LeafInfo:
    sharding = getattr(array, "sharding", None)
    on_mesh = isinstance(sharding, NamedSharding) and sharding.mesh.axis_names
    spec = DistSpec.from_sharding(array.sharding, array.ndim) if on_mesh and isinstance(array, jax.Array) else None
    return LeafInfo(
        shape=array.shape, dtype=array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), spec=spec
    )


def _unique_shards(array: jax.Array) -> list[tuple[Box, Any]]:
    shards = {
        tuple(part.indices(size)[:2] for part, size in zip(shard.index, array.shape, strict=True)): shard
        for shard in array.addressable_shards
    }
    return [(tuple(slice(*span) for span in spans), shard) for spans, shard in shards.items()]
