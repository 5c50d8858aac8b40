"""One part of a stage's program, under `jit`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import filterfalse
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from autopar.pipelines.mail import Mail, shared
from autopar.pipelines.parts import Part, StageProgram
from autopar.pipelines.transport import Transport
from autopar.program.steps import Buffer
from autopar.runtime.executable import compiler_options
from autopar.runtime.lowering import Evaluator


class Results(NamedTuple):
    arrays: Sequence[Any]
    outbox: Any  # the packed values that every stage is to get
    token: Any  # ready when the part has run, and never donated


class CompiledPart:
    def __init__(
        self,
        part: Part,
        program: StageProgram,
        stage: int,
        transport: Transport,
        spare: Sequence[Buffer],
        inbox: Mail | None,
        outbox: Mail | None,
    ) -> None:
        """The part may reuse the memory of `spare` buffers, and prefers the first."""
        self.part, routine, mesh = part, part.routine, transport.meshes[stage]
        unpacked = {part.receives[channel]: channel for channel in shared(part.receives)}
        packed = [part.sends[channel] for channel in shared(part.sends)]
        self.outputs = [buffer for buffer in routine.outputs if buffer not in packed or buffer not in part.spent]
        self.outputs += [
            buffer
            for channel, buffer in part.sends.items()
            if buffer in packed and channel.target is not None and buffer not in self.outputs
        ]
        inputs = [buffer for buffer in routine.inputs if buffer not in unpacked]
        self.donated = _reusable(list(filter(set(inputs).__contains__, spare)), self.outputs)
        self.kept = list(filterfalse(set(self.donated).__contains__, inputs))
        self.reads_rows = bool(unpacked)
        self.reads_index = any(buffer in program.sliced for buffer in inputs)
        self.is_empty = not (routine.steps or routine.outputs or outbox)

        def run(donated: list[Any], kept: list[Any], index: Any, rows: Any) -> Results:
            arrays = dict(zip(self.donated + self.kept, donated + kept, strict=True))
            for buffer, stack in zip(self.kept, kept, strict=True):
                if buffer in program.sliced:
                    arrays[buffer] = lax.dynamic_index_in_dim(stack, index, keepdims=False)
            if inbox is not None:
                arrays.update((buffer, inbox.unpack(rows, channel)) for buffer, channel in unpacked.items())
            results = Evaluator(program.program.mesh, mesh).run(routine, [arrays[buffer] for buffer in routine.inputs])
            made = dict(zip(routine.outputs, results, strict=True))
            row = outbox and outbox.pack([made[buffer] for buffer in packed])
            return Results([made[buffer] for buffer in self.outputs], row, jnp.zeros((), bool))

        run.__name__ = "stage{}_{}{}".format(stage, *part.name)
        whole = NamedSharding(mesh, PartitionSpec())
        shardings = Results(
            [transport.sharding(stage, buffer.layout) for buffer in self.outputs], outbox and whole, whole
        )
        self.run = jax.jit(run, out_shardings=shardings, donate_argnums=0, compiler_options=compiler_options(mesh))


def _reusable(spare: Sequence[Buffer], outputs: Sequence[Buffer]) -> list[Buffer]:
    """JAX warns of a donation that no result can take over."""

    def kind(buffer: Buffer) -> tuple[Any, ...]:
        return buffer.value.shape, buffer.value.dtype, buffer.layout

    wanted, donated = Counter(map(kind, outputs)), []
    for buffer in spare:
        if wanted[kind(buffer)]:
            wanted[kind(buffer)] -= 1
            donated.append(buffer)
    return donated
