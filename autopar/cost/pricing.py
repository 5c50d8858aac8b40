"""The price of a whole program."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from autopar.cost.memory import Memory, peak_memory
from autopar.cost.timing import Timing
from autopar.graph.ir import Role, describe_array
from autopar.graph.origin import Origin
from autopar.mesh.dist_spec import DistSpec, spec_of
from autopar.mesh.layout import ways
from autopar.mesh.routes import Move, MoveKind, wire_bytes
from autopar.program.steps import Compute, Program, Reshard, Routine, Step, block_bytes

# XLA orders the steps in its own way, and leaves gaps between buffers.
SLACK = 1.15


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What one step costs each device, as modelled.

    Attributes:
        seconds: The whole step: the sum of the next two, less what the hardware overlaps.
        compute_seconds: Arithmetic and memory traffic.
        communication_seconds: The collectives, and feeding the input from the host.
        flops: Of matrix multiplications and convolutions.
        wire_bytes: Sent in collectives, under the ring algorithm.
        peak_bytes: The most memory held at once.
        cautious_peak_bytes: What a memory limit is held against. It adds 15% to all but the arguments and results and,
            for hardware that names no platform, assumes the little fusion of XLA:CPU rather than the TPU's.
    """

    seconds: float
    compute_seconds: float
    communication_seconds: float
    flops: int
    wire_bytes: float
    peak_bytes: int
    cautious_peak_bytes: int


@dataclass(frozen=True, kw_only=True)
class Collective:
    """One collective of a plan. `wire_bytes` and `seconds` are per device, for all `count` runs in a step."""

    kind: str
    axes: tuple[str, ...]
    count: int
    wire_bytes: float
    seconds: float
    array: str  # the dtype and shape of the whole array, such as "bf16[8,1024]"
    before: DistSpec
    after: DistSpec
    _origin: Origin = field(repr=False, compare=False)

    @property
    def source(self) -> str:
        """The user's `file:line` that needs it."""
        return self._origin.line() or "<arguments or result>"


@dataclass(frozen=True)
class Priced:
    program: Program
    timing: Timing
    cost: Cost
    collectives: tuple[Collective, ...]
    memory: Memory  # under the cautious model, which is the one that a limit binds


def price(program: Program, timing: Timing) -> Priced:
    compute, flops, collectives = _totals(program.main, timing)
    fed = [b for b, a in zip(program.main.inputs, program.graph.arguments, strict=True) if a.role is Role.INPUT]
    communication = sum(c.seconds for c in collectives) + sum(timing.feed_seconds(b.value, b.layout) for b in fed)
    memory, expected = peak_memory(program, timing.fusion.cautious, SLACK), peak_memory(program, timing.fusion)
    cost = Cost(
        seconds=_overlapped(compute, communication, timing),
        compute_seconds=compute,
        communication_seconds=communication,
        flops=flops,
        wire_bytes=sum(c.wire_bytes for c in collectives),
        peak_bytes=expected.peak_bytes,
        cautious_peak_bytes=max(memory.peak_bytes, expected.peak_bytes),
    )
    return Priced(program, timing, cost, tuple(collectives), memory)


def routine_seconds(routine: Routine, timing: Timing) -> float:
    compute, _, collectives = _totals(routine, timing)
    return _overlapped(compute, sum(c.seconds for c in collectives), timing)


def _overlapped(compute: float, communication: float, timing: Timing) -> float:
    return max(compute + (1 - timing.hardware.overlap) * communication, communication)


def _totals(routine: Routine, timing: Timing) -> tuple[float, int, list[Collective]]:
    """The seconds of compute, the FLOPs and the collectives."""
    compute, flops = 0.0, 0
    collectives: list[Collective] = []
    for step, repeats in routine.walk():
        if isinstance(step, Compute) and step.op.rule:
            compute += repeats * step_seconds(step, timing)
            flops += repeats * step.op.rule.flops // ways(step.work_axes, timing.mesh.shape)
        if repeats:
            collectives += _collectives(step, repeats, timing)
    return compute, flops, collectives


def step_seconds(step: Compute, timing: Timing) -> float:
    return timing.compute_seconds(step.op, [b.layout for b in (*step.inputs, *step.outputs)], step.work_axes)


def _collectives(step: Step, repeats: int, timing: Timing) -> Iterator[Collective]:
    if isinstance(step, Reshard):
        moves, origin = [move for move in step.route if not move.is_local], step.origin
    elif isinstance(step, Compute) and step.combined_axes:
        layout = step.outputs[0].layout
        before = layout._replace(partial=step.combined_axes)
        moves, origin = [Move(MoveKind.ALL_REDUCE, step.combined_axes, before, layout)], step.op.origin
    else:
        return
    mesh, value = timing.mesh, step.outputs[0].value
    for move in moves:
        sent = wire_bytes(move.kind, ways(move.axes, mesh.shape), block_bytes(value, move.before, mesh.shape))
        yield Collective(
            kind=move.kind.value,
            axes=tuple(mesh.dim_names[axis] for axis in move.axes),
            count=repeats,
            wire_bytes=repeats * sent,
            seconds=repeats * timing.move_seconds(value, move),
            array=describe_array(value.shape, value.dtype),
            before=spec_of(mesh, move.before),
            after=spec_of(mesh, move.after),
            _origin=origin,
        )
