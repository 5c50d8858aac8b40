"""Which values reach device memory once XLA has fused what it can."""

from __future__ import annotations

from collections import defaultdict

from autopar.graph.ir import Block, Graph, Op, Value
from autopar.graph.rules.base import Work


class Fusion:
    def __init__(self, graph: Graph) -> None:
        self.stored: set[Value] = set()
        self._read_from_memory: set[Value] = set()  # stored values, and their reshapes, transposes and slices
        self._add(graph.body)
        for op in graph.body.walk():
            for body in op.bodies:
                self._add(body)

    def traffic(self, op: Op) -> tuple[int, ...]:
        """How many times the op moves each operand and result through memory."""
        assert op.rule is not None
        written = [int(value in self.stored) for value in op.outputs]
        if op.rule.work is Work.VIEW:
            return (*(0 for _ in op.inputs), *written)
        read = [int(value in self._read_from_memory) for value in op.inputs]
        if op.rule.work is Work.LOOKUP:
            # An update writes its window in place, and a lookup reads only as much as it returns.
            in_place = op.outputs[0].shape == op.inputs[0].shape
            return (0, *(2 for _ in read[1:]), 0) if in_place else (0, *read[1:], 2)
        return (*read, *written)

    def _add(self, block: Block) -> None:
        stages = block.stages()
        needs_memory = set(block.outputs)
        read_until: dict[Value, int] = defaultdict(int)
        for op in reversed(block.ops):
            work = op.rule.work if op.rule else Work.KERNEL
            if _only_reindexes(op):
                if op.outputs[0] in needs_memory:
                    needs_memory.update(op.inputs)
            else:
                self.stored.update(
                    value
                    for value in op.outputs
                    if work >= Work.REDUCE
                    or value in needs_memory
                    or (work is Work.MAP and read_until[value] > stages[op])
                )
            if work > Work.REDUCE:
                needs_memory.update(op.inputs)
            last = max([stages[op], *(read_until[value] for value in op.outputs if value not in self.stored)])
            for value in op.inputs:
                read_until[value] = max(read_until[value], last)
        self.stored.update(block.inputs)
        self._read_from_memory.update(block.inputs)
        for op in block.ops:
            for value in op.outputs:
                shares = _is_view(op) and op.inputs and op.inputs[0] in self._read_from_memory
                if value in self.stored or (shares and value.nbytes <= op.inputs[0].nbytes):
                    self._read_from_memory.add(value)


def _is_view(op: Op) -> bool:
    return op.rule is not None and op.rule.work is Work.VIEW


def _only_reindexes(op: Op) -> bool:
    return _is_view(op) and len(op.inputs) == len(op.outputs) == 1 and op.inputs[0].nbytes == op.outputs[0].nbytes
