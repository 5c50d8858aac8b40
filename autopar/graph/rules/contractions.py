"""Matrix multiplication and convolution."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from autopar.graph.rules.base import EITHER_OPERAND, Call, Rule, Shard, Work, rule_for
from autopar.graph.rules.elementwise import keeps_precision


@rule_for("dot_general")
def _dot(call: Call) -> Rule:
    (left_sum, right_sum), (left_batch, right_batch) = call.params["dimension_numbers"]
    left = list(range(call.rank))
    shared = dict(zip((*right_sum, *right_batch), (*left_sum, *left_batch), strict=True))
    right = [shared.get(dim, call.rank + dim) for dim in range(len(call.operands[1].shape))]
    result = [*left_batch, *(x for x in left if x not in right), *(x for x in right if x not in left)]
    depth = math.prod(call.operands[0].shape[dim] for dim in left_sum)
    return call.rule(
        [left, right],
        [result],
        linear=EITHER_OPERAND if keeps_precision(call) else (),
        work=Work.KERNEL,
        flops=2 * depth * math.prod(call.results[0].shape),
    )


@rule_for("conv_general_dilated")
def _convolution(call: Call) -> Rule:
    """Spatial dimensions stay whole: splitting them would need halo exchanges."""
    feature_groups, batch_groups = call.params["feature_group_count"], call.params["batch_group_count"]
    # Each pair labels the two dimensions that `dimension_numbers` lists first.
    pairs: list[tuple[Hashable, Hashable]]
    if feature_groups > 1:
        pairs = [("batch", "group"), ("group", None), ("batch", "group")]
    elif batch_groups > 1:
        pairs = [("group", "in"), ("group", "in"), (None, "group")]
    else:
        pairs = [("batch", "in"), ("out", "in"), ("batch", "out")]
    image, kernel, result = (
        [dict(zip(order, pair, strict=False)).get(dim) for dim in range(call.rank)]
        for order, pair in zip(call.params["dimension_numbers"], pairs, strict=True)
    )
    return call.rule(
        [image, kernel],
        [result],
        limits={"group": feature_groups * batch_groups},
        work=Work.KERNEL,
        flops=_convolution_flops(call),
        local=_local_convolution,
        per_shard=feature_groups * batch_groups > 1,
    )


def _local_convolution(shard: Shard, image: Any, kernel: Any) -> Any:
    outputs = shard.params["dimension_numbers"].rhs_spec[0]
    pieces = shard.operand_shapes[1][outputs] // kernel.shape[outputs]
    counts = {name: max(1, shard.params[name] // pieces) for name in ("feature_group_count", "batch_group_count")}
    return shard.bind(image, kernel, **counts)


def _convolution_flops(call: Call) -> int:
    """Leaves out the taps that fall on padding or between dilated inputs."""
    params = call.params
    image, kernel, result = (
        [array.shape[dim] for dim in order]
        for array, order in zip((*call.operands, *call.results), params["dimension_numbers"], strict=True)
    )
    flops = 2 * result[0] * result[1] * kernel[1]
    for i, (inputs, taps, outputs) in enumerate(zip(image[2:], kernel[2:], result[2:], strict=True)):
        gap = params["lhs_dilation"][i]
        starts = np.arange(outputs) * params["window_strides"][i] - params["padding"][i][0]
        places = np.add.outer(starts, np.arange(taps) * params["rhs_dilation"][i])
        flops *= int(np.count_nonzero((places >= 0) & (places < inputs * gap) & (places % gap == 0)))
    return flops
