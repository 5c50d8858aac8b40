"""How long a collective takes on the axes of one mesh."""

from __future__ import annotations

from autopar.cost.hardware import Hardware
from autopar.mesh.layout import Axes, ways
from autopar.mesh.process_mesh import ProcessMesh
from autopar.mesh.routes import MoveKind, wire_bytes


class Network:
    def __init__(self, hardware: Hardware, mesh: ProcessMesh) -> None:
        self.hardware, self.mesh_shape = hardware, mesh.shape

    def seconds(self, kind: MoveKind, axes: Axes, block_bytes: float) -> float:
        """The time of one collective over `axes`, where each device starts with `block_bytes`."""
        hops = 1 if kind is MoveKind.PERMUTE else sum(self.mesh_shape[axis] - 1 for axis in axes)
        latency = hops * self.hardware.link_latency * (2 if kind is MoveKind.ALL_REDUCE else 1)
        transfer = wire_bytes(kind, ways(axes, self.mesh_shape), block_bytes) / self.hardware.link_bandwidth
        # Hops and transfers are pipelined, so the slower one decides. Rounding the corner keeps bytes from being free.
        return float((latency**4 + transfer**4) ** 0.25)
