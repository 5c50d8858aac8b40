"""Digests of a graph that are the same in every process."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np

from autopar.graph.ir import Block, Graph, Value


def digest(parts: Iterable[object]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(repr(part).encode())
    return hasher.hexdigest()[:32]


def exact_fingerprint(graph: Graph) -> str:
    """Covers every op, shape and scalar constant, but not the data of constant arrays."""
    return digest(_describe(graph.body))


def outline_fingerprint(graph: Graph) -> str:
    """Covers the boundary and the matmuls, which stay the same when another JAX version traces the function."""
    boundary = [str(value) for value in (*graph.body.inputs, *graph.body.outputs)]
    return digest([boundary, sorted(op.rule.flops for op in graph.body.walk() if op.rule and op.rule.flops)])


def _describe(block: Block) -> Iterator[object]:
    numbers = {value: i for i, value in enumerate(block.inputs)}

    def refer(value: Value) -> object:
        if value.constant is None:
            return numbers[value]
        return str(value), np.asarray(value.constant).item() if value.dtype.name[:3] != "key" and not value.shape else 0

    yield [str(value) for value in block.inputs]
    for op in block.ops:
        settings = sorted((name, plain) for name, param in op.params.items() if (plain := _plain(param)) is not None)
        yield op.name, [refer(value) for value in op.inputs], [str(value) for value in op.outputs], settings, op.pin
        numbers.update((value, len(numbers)) for value in op.outputs)
        for body in op.bodies:
            yield from _describe(body)
    yield [refer(value) for value in block.outputs]


def _plain(param: Any) -> object:
    """None for parameters such as functions, which have no lasting spelling."""
    if isinstance(param, Enum):
        return param.name
    if isinstance(param, np.generic):
        return param.item()
    if isinstance(param, tuple | list):
        return [_plain(item) for item in param]
    return param if isinstance(param, Number | str) else None
