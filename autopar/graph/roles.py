"""Which arguments are state, which is the input, and which stay resident."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from autopar.errors import PlanError
from autopar.graph.ir import Role
from autopar.graph.signature import Signature, argument_numbers


def assign_roles(
    signature: Signature,
    result: Any,
    state_argnums: int | Iterable[int] | None,
    input_argnums: int | Iterable[int] | None,
) -> tuple[dict[int, Role], dict[int, int]]:
    """The role of each dynamic argument and, for state, the leaf of the result at which it comes back."""
    count = len(signature.args)
    state = None if state_argnums is None else argument_numbers("state_argnums", state_argnums, count)
    inputs = None if input_argnums is None else argument_numbers("input_argnums", input_argnums, count)
    for i in (*(state or ()), *(inputs or ())):
        if i in signature.static or (i in (state or ()) and i in (inputs or ())):
            raise PlanError(f"'{signature.names[i]}' may be in only one of state_, input_ and static_argnums")
    filled = [i for i in signature.dynamic if jax.tree.leaves(signature.args[i])]
    candidates = [i for i in filled if (i in state if state is not None else i not in (inputs or ()))]
    returns = _match(signature, candidates, result)
    if lost := [signature.names[i] for i in candidates if state is not None and i not in returns]:
        raise PlanError(f"state_argnums names {lost}, but no part of the result has the same tree, shapes and dtypes")
    if inputs is None:
        inputs = tuple(i for i in filled if i not in returns)[-1:]
    roles = {i: Role.STATE if i in returns else Role.INPUT if i in inputs else Role.RESIDENT for i in signature.dynamic}
    return roles, returns


def _match(signature: Signature, candidates: list[int], result: Any) -> dict[int, int]:
    types = _types(result)
    parts = list(_subtrees(jax.tree.structure(result)))
    taken: set[int] = set()
    returns = {}
    # Larger trees choose first, so that a lone array cannot take a leaf out of the middle of one.
    for i in sorted(candidates, key=lambda i: -len(jax.tree.leaves(signature.args[i]))):
        structure, wanted = jax.tree.structure(signature.args[i]), _types(signature.args[i])
        for part, start in parts:
            span = range(start, start + part.num_leaves)
            if part == structure and types[span.start : span.stop] == wanted and taken.isdisjoint(span):
                returns[i] = start
                taken.update(span)
                break
    return returns


def _types(tree: Any) -> list[tuple[Any, Any]]:
    return [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


def _subtrees(structure: Any) -> Iterator[tuple[Any, int]]:
    """Each subtree with the number of its first leaf, the shallowest first."""
    queue = deque([(structure, 0)])
    while queue:
        node, start = queue.popleft()
        yield node, start
        for child in node.children():
            queue.append((child, start))
            start += child.num_leaves
