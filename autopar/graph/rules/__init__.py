"""The factor rule of each primitive, with a module per family."""

import jax.numpy as jnp
from jax.extend.core import Primitive

from autopar.graph.rules import contractions, elementwise, indexing, ragged, randomness, reductions, shapes  # noqa: F401
from autopar.graph.rules.base import BUILT_IN, Call, Rule
from autopar.graph.rules.custom import REGISTERED


def find_rule(primitive: Primitive, call: Call) -> Rule | None:
    """The rule for this use of `primitive`, or None if the primitive is unknown."""
    maker = REGISTERED.get(primitive.name) or REGISTERED.get(primitive) or BUILT_IN.get(primitive.name)
    if maker is None:
        return None
    if any(0 in array.shape for array in (*call.operands, *call.results)):
        return call.whole()
    rule = maker(call)
    if rule.combine == "sum" and not all(jnp.issubdtype(array.dtype, jnp.number) for array in call.results):
        return _without_sums(rule)
    return rule


def _without_sums(rule: Rule) -> Rule:
    """Booleans and keys cannot be added up across devices."""
    sizes = tuple(1 if factor in rule.reduced else size for factor, size in enumerate(rule.sizes))
    return rule._replace(sizes=sizes, reduced=(), linear=())
