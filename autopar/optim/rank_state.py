"""Optimizer state that differs between ranks.

A state is a plain pair, (what ranks share, each rank's own), so that `(P(), P("dp"))` is a prefix of specs for it.
Each leaf of the second part has a leading dimension of 1, along which `shard_map` stacks the ranks' values.
"""

from __future__ import annotations

from typing import Any

import jax

from autopar.errors import SpecError
from autopar.optim.varying import is_bound, vary


def pack(tree: Any, axes: tuple[str, ...]) -> Any:
    # With pmap, a state is often made outside and then replicated.
    bound = [name for name in axes if is_bound(name)]
    return jax.tree.map(lambda leaf: vary(leaf, bound)[None], tree)


def unpack(tree: Any, axes: tuple[str, ...]) -> Any:
    if wrong := [leaf.shape for leaf in jax.tree.leaves(tree) if leaf.shape[:1] != (1,)]:
        raise SpecError(
            f"a rank's own state has a leading dimension of 1, but one leaf has shape {wrong[0]}: "
            f"give the state the specs (P(), P({axes}))"
        )
    return jax.tree.map(lambda leaf: vary(leaf, axes)[0], tree)
