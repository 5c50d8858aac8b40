"""Random keys and bits. Every plan draws the same numbers: bits are made as global arrays, or key by key."""

import jax

from autopar.graph.rules.base import Call, Rule, Work, rule_for
from autopar.graph.rules.elementwise import elementwise


def _is_splittable(key_dtype: object) -> bool:
    """Only partitionable Threefry computes each element from its own position; the others draw one stream."""
    return str(key_dtype) == "key<fry>" and bool(jax.config.jax_threefry_partitionable)  # type: ignore[attr-defined]


@rule_for("random_bits", "random_split")
def _draw(call: Call) -> Rule:
    if not _is_splittable(call.operands[0].dtype):
        return call.whole()
    return call.rule([range(call.rank)], [range(len(call.results[0].shape))])


@rule_for("random_seed", "random_fold_in", "random_clone")
def _per_key(call: Call) -> Rule:
    return elementwise(call) if _is_splittable(call.results[0].dtype) else call.whole()


@rule_for("random_gamma")
def _rejection_sampling(call: Call) -> Rule:
    """Each key feeds its own elements, in a loop that no other device need wait for."""
    if not _is_splittable(call.operands[0].dtype):
        return call.whole()
    labels = [dim if dim < call.rank else None for dim in range(len(call.results[0].shape))]
    return call.rule([range(call.rank), labels], [labels], work=Work.KERNEL, per_shard=True)


@rule_for("random_wrap", "random_unwrap")
def _key_data(call: Call) -> Rule:
    ranks = call.rank, len(call.results[0].shape)
    operand, result = ([dim if dim < min(ranks) else None for dim in range(rank)] for rank in ranks)
    return call.rule([operand], [result], work=Work.VIEW)


rule_for("threefry2x32")(elementwise)
