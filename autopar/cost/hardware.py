"""The figures that describe one device and its links."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from numbers import Real

from autopar.errors import PlanError, listing


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What one device can do, in SI units.

    Attributes:
        flops: Matrix-multiplication FLOP/s.
        memory_bytes: Device memory.
        memory_bandwidth: Bytes/s to that memory.
        link_bandwidth: Bytes/s that a device can send to its peers.
        link_latency: Seconds per hop of a collective.
        host_bandwidth: Bytes/s at which the host feeds a device. By default that link is like the others.
        name: Shown in reports.
    """

    flops: float
    memory_bytes: float
    memory_bandwidth: float
    link_bandwidth: float
    link_latency: float
    host_bandwidth: float | None = None
    name: str = "custom"

    def __post_init__(self) -> None:
        problems = []
        for name in (field.name for field in fields(self) if field.name != "name"):
            figure = getattr(self, name)
            if figure is None and name == "host_bandwidth":
                continue
            if not isinstance(figure, Real) or math.isnan(figure) or figure < 0 or not (figure or "latency" in name):
                problems.append(f"{name} must be a positive number, not {figure!r}")
        if problems:
            raise PlanError(listing("bad Hardware", problems))


def resolve_hardware(hardware: object, devices: int) -> Hardware:
    if isinstance(hardware, Hardware):
        return hardware
    if hardware is not None:
        raise PlanError(f"hardware is a Hardware or None, not {hardware!r}")
    return Hardware(
        flops=5e10, memory_bytes=16e9, memory_bandwidth=1e10, link_bandwidth=5e9, link_latency=2e-5, name="cpu"
    )
