"""An array whose rows lie on several meshes, as stacked layers do in a pipeline."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_pytree_with_keys_class
class Stripes:
    """Stands for the concatenation of `pieces` along `dim`. A checkpoint holds it as that one array."""

    def __init__(self, pieces: Iterable[Any], dim: int) -> None:
        self.pieces, self.dim = tuple(pieces), dim

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.pieces[0].shape
        return (*first[: self.dim], self.spans[-1][1], *first[self.dim + 1 :])

    @property
    def dtype(self) -> Any:
        return self.pieces[0].dtype

    @property
    def spans(self) -> list[tuple[int, int]]:
        return list(pairwise([0, *accumulate(piece.shape[self.dim] for piece in self.pieces)]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.concatenate([np.asarray(piece, dtype) for piece in self.pieces], self.dim)

    def __repr__(self) -> str:
        return f"Stripes({list(self.pieces)}, dim={self.dim})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], int]:
        return [(jax.tree_util.SequenceKey(i), piece) for i, piece in enumerate(self.pieces)], self.dim

    @classmethod
    def tree_unflatten(cls, dim: int, pieces: Iterable[Any]) -> Stripes:
        return cls(pieces, dim)


def is_stripes(node: object) -> bool:
    return isinstance(node, Stripes)
