"""A live tree as a `Source`, so that it is exported as a checkpoint is: a slab at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, final

import jax
import numpy as np

from autopar.checkpoint.holdings import holdings_of
from autopar.checkpoint.pieces import overlap, view_of
from autopar.checkpoint.source import Box, LeafInfo
from autopar.errors import CheckpointError, listing


@final
class TreeSource:
    format = "tree"
    info: Any = None
    leaves: Mapping[str, LeafInfo]

    def __init__(self, tree: Any) -> None:
        holdings = holdings_of(tree)
        self._arrays = {path: array for path, _, array in holdings}
        self.leaves = {path: leaf for path, leaf, _ in holdings}
        if spread := [
            repr(path)
            for path, array in self._arrays.items()
            if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated)
        ]:
            raise CheckpointError(
                listing("these leaves lie partly in other processes; save them, and export from that path", spread)
            )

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


def _unique_shards(array: jax.Array) -> list[tuple[Box, Any]]:
    shards = {
        tuple(part.indices(size)[:2] for part, size in zip(shard.index, array.shape, strict=True)): shard
        for shard in array.addressable_shards
    }
    return [(tuple(slice(*span) for span in spans), shard) for spans, shard in shards.items()]
