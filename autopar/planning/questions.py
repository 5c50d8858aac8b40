"""The questions about a plan whose answers need the search."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autopar.cost.outcome import Outcome
from autopar.errors import PlanError, SpecError, listing
from autopar.graph.ir import Graph
from autopar.graph.spec_trees import Rules, specs_per_leaf
from autopar.graph.tracing import Trace
from autopar.mesh.pins import resolve_pin
from autopar.report.reasons import reasons
from autopar.report.text import ArgumentRow, argument_rows, arguments_table, leaves_at
from autopar.search.alternatives import alternatives
from autopar.search.planner import Goal, search_graph
from autopar.search.sharding import on_ranks

_MOST_EXPLAINED = 2  # each takes a search


def explain_path(outcome: Outcome, path: str) -> str:
    rows = argument_rows(outcome.priced, leaves_at(outcome.priced, path))
    # "up" also names the optimizer's moments of that weight, which come later and are as large.
    largest = sorted((row for row in rows if not row.group.mirrors), key=lambda row: -_whole_bytes(outcome, row))
    explained = [row for row in rows if row in largest[:_MOST_EXPLAINED]]
    sections = [reasons(outcome, row, *alternatives(outcome, row.group.members[0])) for row in explained]
    rest = ["For the reasons of a smaller array, give its own path."] * (len(largest) > _MOST_EXPLAINED)
    return "\n\n".join([arguments_table(rows), *sections, *rest])


def _whole_bytes(outcome: Outcome, row: ArgumentRow) -> int:
    return outcome.priced.program.main.inputs[row.group.members[0]].value.nbytes * len(row.group.members)


def replan(trace: Trace, outcome: Outcome, pins: Mapping[str, Any]) -> Outcome:
    timing = outcome.priced.timing
    goal = Goal(timing.hardware, outcome.memory_limit, outcome.may_recompute, outcome.never_recompute)
    return on_ranks(search_graph(_pinned(trace, outcome, pins), [timing.priced_on], goal), timing.mesh)


def _pinned(trace: Trace, outcome: Outcome, pins: Mapping[str, Any]) -> Graph:
    """The graph as traced, with the plan's pins and then these."""
    if not isinstance(pins, Mapping):
        example = '{"params/embed": P("mp")}'
        raise PlanError(f"replan takes a dict from path patterns to specs, such as {example}, not {pins!r}")
    program, signature = outcome.priced.program, trace.signature
    trees = {signature.names[i]: signature.args[i] for i in signature.dynamic}
    # Each spec is boxed, to tell a None that frees a leaf from a leaf that no pattern matches.
    boxes, _ = specs_per_leaf(Rules({pattern: [spec] for pattern, spec in pins.items()}), trees, None, None)
    arguments, results, problems = list(program.graph.arguments), program.graph.results, []
    for i, box in enumerate(boxes):
        if box is None:
            continue
        argument, shape = arguments[i], program.main.inputs[i].value.shape
        try:
            pin = None if box[0] is None else resolve_pin(box[0], program.mesh, shape)
        except SpecError as error:
            problems.append(f"{argument.path}: {error}")
            continue
        # State that out_specs pins otherwise leaves in that spec, as it does for `plan`.
        leaving = None if argument.result is None else results[argument.result].pin
        is_tied = leaving is None or pin in (None, leaving)
        arguments[i] = replace(
            argument, pin=leaving if pin is None else pin, result=argument.result if is_tied else None
        )
    if problems:
        raise SpecError(listing("a spec does not fit", problems))
    return Graph(trace.graph(program.mesh).body, tuple(arguments), results)
