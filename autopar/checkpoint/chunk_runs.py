"""Which runs of stored chunks some boxes need, and where each part of a run goes. Arithmetic only."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from autopar.mesh.layout import Shape

Bounds = tuple[tuple[int, int], ...]  # a start and a stop per dimension


class Copy(NamedTuple):
    """`outs[out][to] = part[index_in_part]`, where `part` has `shape` and starts at element `first` of the block."""

    first: int
    shape: Shape
    index_in_part: tuple[Any, ...]
    out: int
    to: tuple[Any, ...]


class Run(NamedTuple):
    """Elements `first` to `stop` of a block, which are whole chunks."""

    block: int
    first: int
    stop: int
    copies: list[Copy]


def find_runs(grid: Sequence[tuple[Shape, Shape]], boxes: Sequence[Bounds], chunk: int, longest: int) -> list[Run]:
    """`grid` has each block's start and shape. `chunk` and `longest`, the limit on a run, count elements."""
    runs: list[Run] = []
    for block, outs in sorted(_outs_by_block(grid, boxes).items()):
        origin, shape = grid[block]
        # From here on, coordinates count from the block's corner.
        wanted = [(out, [(a - o, b - o) for (a, b), o in zip(boxes[out], origin, strict=True)]) for out in outs]
        size = math.prod(shape)
        for first in range(0, size, chunk):
            stop = min(first + chunk, size)
            if not (copies := list(_copies(shape, first, stop, wanted))):
                continue
            last = runs[-1] if runs else None
            if last and (last.block, last.stop) == (block, first) and stop - last.first <= longest:
                runs[-1] = Run(block, last.first, stop, last.copies + copies)
            else:
                runs.append(Run(block, first, stop, copies))
    return runs


def _outs_by_block(grid: Sequence[tuple[Shape, Shape]], boxes: Sequence[Bounds]) -> dict[int, list[int]]:
    numbers = {start: number for number, (start, _) in enumerate(grid)}
    edges = [sorted(set(starts)) for starts in zip(*numbers, strict=True)]
    found: dict[int, list[int]] = {}
    for out, box in enumerate(boxes):
        if all(a < b for a, b in box):
            spans = [e[bisect_right(e, a) - 1 : bisect_left(e, b)] for e, (a, b) in zip(edges, box, strict=True)]
            for start in product(*spans):
                found.setdefault(numbers[start], []).append(out)
    return found


def _copies(shape: Shape, first: int, stop: int, wanted: list[tuple[int, list[tuple[int, int]]]]) -> Iterator[Copy]:
    for part in _as_boxes(shape, first, stop):
        extent = tuple(b - a for a, b in part)
        for out, box in wanted:
            common = [(max(a, c), min(b, d), a, c) for (a, b), (c, d) in zip(part, box, strict=True)]
            if all(low < high for low, high, _, _ in common):
                # The Ellipsis keeps a 0-d array an array.
                index = (*(slice(low - a, high - a) for low, high, a, _ in common), ...)
                to = (*(slice(low - c, high - c) for low, high, _, c in common), ...)
                yield Copy(first, extent, index, out, to)
        first += math.prod(extent)


def _as_boxes(shape: Shape, first: int, stop: int) -> Iterator[Bounds]:
    """A row-major range as boxes, in order: the end of a row, whole rows, and the start of a row."""
    if not shape:
        yield ()
        return
    length = math.prod(shape[1:])
    while first < stop:
        row, skipped = divmod(first, length)
        if not skipped and (rows := (stop - first) // length):
            yield ((row, row + rows), *((0, n) for n in shape[1:]))
            first += rows * length
        else:
            end = min(length, stop - row * length)
            yield from (((row, row + 1), *inner) for inner in _as_boxes(shape[1:], skipped, end))
            first = row * length + end
