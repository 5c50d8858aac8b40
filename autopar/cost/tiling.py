"""How much of the matrix unit a matmul wastes when splitting makes it narrow."""

from __future__ import annotations

import math
from collections.abc import Sequence

from autopar.graph.rules.base import Rule
from autopar.mesh.layout import Axes, Layout, Shape, ways

_TILES = {"tpu": 128, "gpu": 64, "cpu": 16}


def padding_factor(
    rule: Rule, layouts: Sequence[Layout], work_axes: Axes, mesh_shape: Shape, platform: str | None
) -> float:
    """The padded work of a block over its share of the unsplit op's padded work. It is 1 with no platform."""
    if platform is None or len(layouts) != 3 or not work_axes:
        return 1.0
    left, right, result = ({f for factors in dims for f in factors} for dims in (*rule.operands, *rule.results))
    columns, depth, batch = (
        math.prod(rule.sizes[f] for f in group)
        for group in (right - left, (left & right) - result, left & right & result)
    )
    rows = max(1, rule.flops // (2 * columns * depth * batch))
    tile, total, factor = _TILES[platform], ways(work_axes, mesh_shape), 1.0
    # Each of the three sides is split by the axes that one of the arrays lacks.
    for size, layout in zip((columns, rows, depth), layouts, strict=True):
        pieces = max(1, total // ways(layout.split_axes, mesh_shape))
        factor *= pieces * math.ceil(size / pieces / tile) / math.ceil(size / tile)
    return factor
