"""From a graph to a plan: picks the mesh, what to recompute, and the strategies."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from autopar.cost.fusion import Fusion
from autopar.cost.hardware import Hardware
from autopar.cost.outcome import Outcome, RunnerUp
from autopar.cost.timing import Timing
from autopar.graph.ir import Graph
from autopar.graph.recomputation import Choices, Segment, check_names, find_segments, recompute
from autopar.mesh.process_mesh import ProcessMesh
from autopar.program.sites import Sites
from autopar.search.fitting import trade_time_for_memory
from autopar.search.recomputing import Offers
from autopar.search.sharding import ShardingSearch, realise
from autopar.search.shortfall import does_not_fit

_LEAST_WEIGHT = 0.05  # even fully overlapped communication must cost something, or the search would waste it
_RECOMPUTATION_ROUNDS = 3
_MESHES_SEARCHED = 3  # in full, once one of them fits
_SKETCH_ERROR = 1.1  # a mesh whose quick estimate is this much slower than a finished plan is given up


@dataclass(frozen=True)
class Goal:
    hardware: Hardware
    memory_limit: float
    may_recompute: bool = True
    never_recompute: tuple[str, ...] = ()


def complete_graph(graph: Graph, mesh: ProcessMesh, hardware: Hardware) -> Outcome:
    timing = Timing(hardware, mesh, Fusion(graph, hardware.platform))
    return realise(ShardingSearch(Sites(graph), timing).complete(), timing)


def search_graph(graph: Graph, meshes: Sequence[ProcessMesh], goal: Goal) -> Outcome:
    """The fastest plan found that fits. With several meshes, the graph may pin nothing to their axes."""
    check_names(graph, goal.never_recompute)
    planner = _Planner(graph, goal)
    weight = max(1 - goal.hardware.overlap, _LEAST_WEIGHT)
    searches = [planner.search(mesh, {}, weight) for mesh in meshes]
    best: dict[ProcessMesh, Outcome] = {}
    if len(meshes) > 1:
        best = {search.timing.mesh: search.sketch().outcome for search in searches}
        searches.sort(key=lambda search: best[search.timing.mesh].seconds)
    rank = _ranking(goal.memory_limit)
    finished: list[Outcome] = []
    for search in searches:
        mesh = search.timing.mesh
        to_beat = min((o.seconds for o in finished if o.peak_bytes <= goal.memory_limit), default=math.inf)
        if finished and (len(finished) == _MESHES_SEARCHED or best[mesh].seconds > _SKETCH_ERROR * to_beat):
            break
        found = planner.fit(search, to_beat)
        cost = found.priced.cost
        if goal.hardware.overlap * cost.communication_seconds > cost.compute_seconds:
            # There is too little compute to hide it behind, so communication counts in full after all.
            found = min(found, planner.fit(planner.search(mesh, {}, 1.0), to_beat), key=rank)
        best[mesh] = min(found, best.get(mesh, found), key=rank)
        finished.append(best[mesh])
    winner, *others = sorted(best.values(), key=rank)
    runners_up = tuple(RunnerUp(other.priced.program.mesh, other.priced.cost) for other in others)
    winner = replace(
        winner, memory_limit=goal.memory_limit, never_recompute=goal.never_recompute, runners_up=runners_up
    )
    # If even the smallest plan is too large under the cautious model, it is still worth having if it should fit.
    if winner.priced.cost.peak_bytes > goal.memory_limit:
        raise does_not_fit(winner, goal.memory_limit, goal.may_recompute)
    return winner


def _ranking(limit: float) -> Callable[[Outcome], tuple[float, float]]:
    """Plans that fit come first, by time; then the others, by memory."""
    return lambda outcome: (max(outcome.peak_bytes, limit), outcome.seconds)


class _Planner:
    def __init__(self, graph: Graph, goal: Goal) -> None:
        self.graph, self.goal = graph, goal
        self._unchanged = Sites(graph), Fusion(graph, goal.hardware.platform)

    @cached_property
    def _segments(self) -> list[Segment]:
        return find_segments(self.graph, self.goal.never_recompute) if self.goal.may_recompute else []

    def search(self, mesh: ProcessMesh, choices: Choices, communication_weight: float) -> ShardingSearch:
        sites, fusion = self._unchanged
        if choices:
            graph = recompute(self.graph, self._segments, choices)
            sites, fusion = Sites(graph), Fusion(graph, self.goal.hardware.platform)
        return ShardingSearch(sites, Timing(self.goal.hardware, mesh, fusion, communication_weight))

    def fit(self, search: ShardingSearch, to_beat: float) -> Outcome:
        """The best plan on the mesh of `search`, or the smallest if none fits."""
        limit, rank = self.goal.memory_limit, _ranking(self.goal.memory_limit)
        fastest = search.solve()
        if fastest.outcome.seconds >= to_beat:
            return fastest.outcome
        seen = [point.outcome for point in trade_time_for_memory(search, fastest, limit)]
        best = min(seen + search.completed_pins(), key=rank)
        if fastest.outcome.peak_bytes <= limit or not self._segments:
            return best
        # Each plan that is too large is a candidate, at its own time plus that of the recomputation that it needs.
        candidates = [(Offers(self._segments, o), o) for o in seen if o.peak_bytes > limit]
        offers, base = min(candidates, key=lambda candidate: _estimate(candidate[0], candidate[1], limit))
        needed, tried = base.peak_bytes - limit, []
        for attempt in range(_RECOMPUTATION_ROUNDS):
            fits = best.peak_bytes <= limit
            choices, extra, freed = offers.covering(needed if fits or attempt < _RECOMPUTATION_ROUNDS - 1 else math.inf)
            if (
                not choices
                or choices in tried
                or base.seconds + extra >= min(to_beat, best.seconds if fits else math.inf)
            ):
                break
            tried.append(choices)
            again = self.search(search.timing.mesh, choices, search.timing.communication_weight)
            seen = [replace(p.outcome, recomputed=choices) for p in trade_time_for_memory(again, again.solve(), limit)]
            best = min(best, *seen, key=rank)
            like_base = min(seen, key=lambda outcome: abs(outcome.seconds - base.seconds - extra))
            if like_base.peak_bytes <= limit:
                break
            needed = freed + like_base.peak_bytes - limit
        return best


def _estimate(offers: Offers, outcome: Outcome, limit: float) -> tuple[float, float]:
    _, extra, freed = offers.covering(outcome.peak_bytes - limit)
    return max(outcome.peak_bytes - freed, limit), outcome.seconds + extra
