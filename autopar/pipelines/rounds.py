"""One stage's share of a spread computation, as a program per round."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from autopar.graph.ir import Op, Phase, Value
from autopar.pipelines.channels import AFTER, PartName, start_part
from autopar.pipelines.spreading import Spread, Spreader


class Rounds:
    def __init__(self, spreader: Spreader, results: Sequence[Spread], stages: int) -> None:
        self._spreader = spreader
        self._makers = {value: op for op in spreader.ops for value in op.outputs}
        self._positions = {op: position for position, op in enumerate(spreader.ops)}
        self._ops: list[set[Op]] = [set() for _ in range(stages)]
        for spread in results:
            for value, place in zip(spread.values, spread.places, strict=True):
                for stage in range(stages) if place.stage is None else [place.stage]:
                    self._need(stage, self._makers.get(value))
        for op, stage in spreader.effects.items():
            self._need(stage, op)
        self.count = 1 + max((self._earliest(op) for ops in self._ops for op in ops), default=0)

    def _need(self, stage: int, op: Op | None) -> None:
        queue = [(stage, op)]
        while queue:
            stage, op = queue.pop()
            if op is not None and op not in self._ops[stage]:
                self._ops[stage].add(op)
                queue += [(stage, self._makers.get(value)) for value in op.inputs]
                if send := self._spreader.sends.get(op):
                    queue.append((send.params["channel"].source, send))

    def _earliest(self, op: Op) -> int:
        return max((self._spreader.rounds.get(value, 0) for value in op.outputs or op.inputs), default=0)

    def ops(self, stage: int) -> list[Op]:
        """Each op runs as late as it can, so that little is kept from one round to the next."""
        due: dict[Value, int] = {}
        rounds: dict[int, list[Op]] = defaultdict(list)
        for op in sorted(self._ops[stage], key=self._positions.__getitem__, reverse=True):
            turn = min((due[value] for value in op.outputs if value in due), default=self.count - 1)
            turn = self._earliest(op) if op.name in ("send", "receive") else turn
            due.update((value, min(turn, due.get(value, turn))) for value in op.inputs)
            rounds[turn].append(op)
        return [
            op for i in range(self.count) for op in (start_part(PartName(AFTER, i), Phase.UPDATE), *rounds[i][::-1])
        ]
