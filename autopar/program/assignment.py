"""A strategy for every site."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from autopar.mesh.layout import Layout, Shape
from autopar.program.sites import Port, Sites
from autopar.program.strategies import Space, Strategy


def spaces_of(sites: Sites, mesh_shape: Shape) -> list[Space]:
    """The strategy space of each site. Like sites share one, and so share its caches."""
    known: dict[object, Space] = {}
    spaces = []
    for site in sites.sites:
        key = (site.rule, site.pin, *site.reachable)
        if key not in known:
            known[key] = Space(site.rule, mesh_shape, site.pin, site.reachable)
        spaces.append(known[key])
    return spaces


@dataclass(frozen=True, eq=False)
class Assignment:
    sites: Sites
    spaces: Sequence[Space]
    strategies: Sequence[Strategy]

    def layout(self, port: Port) -> Layout:
        return self.spaces[port.site].layouts(self.strategies[port.site])[port.position]
