"""The one place that knows the conventions of Equinox and Flax NNX. It imports neither."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import jax

from autopar.errors import PlanError, listing
from autopar.graph.paths import join_path, leaves_with_paths


def _classes(module: str, *names: str) -> tuple[type, ...]:
    """Empty if the library has not been imported, for then none of its objects exists."""
    return tuple(getattr(sys.modules[module], name) for name in names if hasattr(sys.modules.get(module), name))


def in_equinox_module(tree: Any) -> list[bool]:
    """Per leaf, whether a module holds it. Equinox takes the Python numbers there for settings, never for data."""
    modules = _classes("equinox", "Module")
    nodes = jax.tree.leaves(tree, is_leaf=(lambda node: isinstance(node, modules)) if modules else None)
    return [
        held
        for node in nodes
        for held in ([True] * len(jax.tree.leaves(node)) if isinstance(node, modules) else [False])
    ]


def _nnx_objects(tree: Any, root: str, *names: str) -> Iterator[tuple[str, Any]]:
    if classes := _classes("flax.nnx", *names):
        for keys, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, classes)):
            if isinstance(node, classes):
                yield join_path(root, keys), node


def check_unshared(trees: dict[str, Any]) -> None:
    """A tree cannot say that two of its NNX variables are one, so tied weights would be trained apart."""
    first: dict[int, str] = {}
    variables = [entry for name, tree in trees.items() for entry in _nnx_objects(tree, name, "Variable")]
    if shared := [f"{path} is {first[id(v)]}" for path, v in variables if first.setdefault(id(v), path) != path]:
        summary = (
            "an NNX variable is shared, and would come apart; pass the graphdef and state of `nnx.split`, "
            "`nnx.merge` them in the step, and return the new state"
        )
        raise PlanError(listing(summary, shared))


class InPlaceUpdates:
    """Watches the NNX objects among a function's arguments. The function works on copies, so it must return them."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._before = [
            (path, node, dict(leaves_with_paths(node, path)), jax.tree.structure(node))
            for name, tree in arguments.items()
            for path, node in _nnx_objects(tree, name, "Pytree", "Variable")
        ]

    def check_returned(self, result: Any) -> None:
        objects = [node for _, node in _nnx_objects(result, "", "Pytree", "Variable")]
        returned = set(map(id, (*objects, *jax.tree.leaves(objects))))
        lost = []
        for path, node, leaves, structure in self._before:
            changed = [(at, leaf) for at, leaf in leaves_with_paths(node, path) if leaves.get(at) is not leaf]
            lost += [at for at, leaf in changed if id(leaf) not in returned]
            if not changed and id(node) not in returned and structure != jax.tree.structure(node):
                lost.append(f"an attribute of {path}")
        if lost:
            names = ", ".join(dict.fromkeys(at.rpartition(" ")[2].partition("/")[0] for at in lost))
            summary = (
                f"the function updates {names} in place, and the caller would never see it; "
                f"`return {names}, ...` from it, and carry on with what the call returns. It changes"
            )
            raise PlanError(listing(summary, lost))
