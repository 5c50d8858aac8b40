"""The user's own places to cut."""

from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

_Tree = TypeVar("_Tree")
_NAME = "autopar_stage_boundary"


def stage_boundary(x: _Tree) -> _Tree:
    """Marks where `pipeline` may end a stage, and returns `x`, an array or a tree. Elsewhere it does nothing.

    Once a loss function has marks, it is cut only at them. A mark inside a `scan` or a `jax.checkpoint` stands for the
    end of that iteration or call.
    """
    return jax.tree.map(lambda leaf: checkpoint_name(leaf, _NAME) if isinstance(leaf, jax.Array) else leaf, x)


def is_mark(name: str, params: Any) -> bool:
    return name == "name" and params["name"] == _NAME
