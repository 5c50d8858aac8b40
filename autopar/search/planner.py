"""From a graph to a priced program, by search or by completion."""

from __future__ import annotations

from autopar.cost.fusion import Fusion
from autopar.cost.hardware import Hardware
from autopar.cost.pricing import Priced, price
from autopar.cost.timing import Timing
from autopar.graph.ir import Graph
from autopar.mesh.process_mesh import ProcessMesh
from autopar.program.assignment import Assignment, spaces_of
from autopar.program.building import build_program
from autopar.program.sites import Port, SiteKind, Sites
from autopar.search.completion import complete_assignment
from autopar.search.problem import Prices, Problem
from autopar.search.solver import Solver

_TYING_ROUNDS = 1
_TIE_ABOVE = 4000  # sites; a smaller graph is quick enough to search as it is
# Among plans of one speed, prefer the smaller: holding a byte costs this share of the time to read it.
_TIE_BREAK = 1e-3


def realise(assignment: Assignment, timing: Timing) -> Priced:
    return price(build_program(assignment, timing.mesh, timing.route), timing)


def complete_graph(graph: Graph, mesh: ProcessMesh, hardware: Hardware) -> Priced:
    sites, timing = Sites(graph), Timing(hardware, mesh, Fusion(graph))
    return realise(complete_assignment(sites, spaces_of(sites, mesh.shape), timing), timing)


def search_graph(graph: Graph, mesh: ProcessMesh, hardware: Hardware) -> Priced:
    sites, timing = Sites(graph), Timing(hardware, mesh, Fusion(graph))
    spaces = spaces_of(sites, mesh.shape)
    prices = tie_break(sites, hardware)
    hints = [complete_assignment(sites, spaces, timing)] if any(space.pinned_axes for space in spaces) else []
    is_large = len(sites.sites) > _TIE_ABOVE
    problem = Problem(sites, spaces, timing, _TYING_ROUNDS if is_large else None)
    solution = Solver(problem).search(prices, hints)
    if is_large:
        rough, problem = problem.assignment(solution.strategies), Problem(sites, spaces, timing, None)
        solution = Solver(problem).improve(rough, solution.nesting, prices)
    found = [realise(assignment, timing) for assignment in (problem.assignment(solution.strategies), *hints)]
    return min(found, key=lambda priced: priced.cost.seconds)


def tie_break(sites: Sites, hardware: Hardware) -> Prices:
    kept = [site for site in sites.sites if site.kind is not SiteKind.OP]
    return {Port(site.index, len(site.values) - 1): _TIE_BREAK / hardware.memory_bandwidth for site in kept}
