"""The names under which the leaves of a tree are stored."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from autopar.errors import CheckpointError, listing


def escape(key: str) -> str:
    """One key, made fit to be joined with "/"."""
    return key.replace("%", "%25").replace("/", "%2F")


def unescape(part: str) -> str:
    return re.sub("%25|%2F", lambda match: "%" if match[0] == "%25" else "/", part)


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[str], list[Any], Any]:
    """The path of each leaf, the leaves, and the tree's structure. A tree that is one leaf has the path ""."""
    try:
        pairs, treedef = jax.tree_util.tree_flatten_with_path(tree, is_leaf)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"the tree cannot be flattened: {error} Give each dict keys of one type") from error
    paths = ["/".join(escape(_text(key)) for key in keys) for keys, _ in pairs]
    if len(set(paths)) < len(paths):
        shared = [f"{path!r} names {count} leaves" for path, count in Counter(paths).items() if count > 1]
        raise CheckpointError(listing("keys that differ must differ as text too; rename them", shared))
    return paths, [leaf for _, leaf in pairs], treedef


def _text(key: Any) -> str:
    if isinstance(key, DictKey | FlattenedIndexKey):
        return str(key.key)
    if isinstance(key, SequenceKey):
        return str(key.idx)
    return key.name if isinstance(key, GetAttrKey) else str(key)
