"""Puts the pictures of one plan, or of two side by side, together."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from xml.etree.ElementTree import Element

from autopar.cost.outcome import Outcome
from autopar.markup import Content, tag
from autopar.mesh.pictures import mesh_caption, mesh_picture
from autopar.mesh.process_mesh import describe
from autopar.report import text
from autopar.report.difference import differences
from autopar.report.pictures.frame import fragment, html_table, page, section
from autopar.report.pictures.memory import memory_picture, memory_top
from autopar.report.pictures.shares import shares_picture
from autopar.report.pictures.tree import Drawings, search_box, tree_picture
from autopar.report.tables import Table
from autopar.units import in_bytes, in_flops, in_seconds

Named = tuple[str, Outcome]


def plan_page(plans: Sequence[Named]) -> str:
    """A whole page for one plan, or for two."""
    drawings = Drawings()
    title = "Plan for " + " and for ".join(dict.fromkeys(name for name, _ in plans))
    return page(title, [plan_view(plans, drawings), drawings.definitions()])


def plan_fragment(name: str, outcome: Outcome) -> str:
    drawings = Drawings()
    return fragment([plan_view([(name, outcome)], drawings, is_brief=True), drawings.definitions()])


def plan_view(plans: Sequence[Named], drawings: Drawings, is_brief: bool = False) -> Element:
    """Plans share their scales. A brief view starts with all but the arguments closed."""
    outcomes = [outcome for _, outcome in plans]
    top = max(map(memory_top, outcomes))
    full = max(max(o.priced.cost.compute_seconds, o.priced.cost.communication_seconds) for o in outcomes)

    def beside(draw: Callable[[Outcome], Content]) -> Element:
        return tag("div", (tag("div", draw(outcome)) for outcome in outcomes), class_="beside")

    def tables(title: str, read: Callable[[Outcome], Table]) -> Element | None:
        found = {id(outcome): read(outcome) for outcome in outcomes}
        if not any(table.rows for table in found.values()):
            return None
        return section(title, beside(lambda outcome: _table_or("None.", found[id(outcome)])), is_open=not is_brief)

    roles = [""] if len(plans) == 1 else ["This plan: ", "The other: "]
    headers = [_header(role + name, outcome) for role, (name, outcome) in zip(roles, plans, strict=True)]
    notes = [[tag("p", note, class_="note") for note in text.notes(outcome.priced)] for outcome in outcomes]
    return tag(
        "div",
        tag("div", (tag("div", *parts) for parts in zip(headers, notes, strict=True)), class_="beside"),
        section("Differences", _table_or("None.", differences(*outcomes))) if len(plans) > 1 else None,
        section("Arguments", search_box(), beside(lambda o: tree_picture(o.priced, drawings))),
        section("Memory over the step", beside(lambda o: memory_picture(o, top)), is_open=not is_brief),
        section("Time and traffic", beside(lambda o: shares_picture(o.priced, full)), is_open=not is_brief),
        tables("Largest collectives", lambda o: text.largest_collectives(o.priced)),
        tables("Recomputed in the backward pass", lambda o: text.recomputed(o.priced)),
        tables("Other meshes that were tried", text.runners_up),
        class_="plan pair" if len(plans) > 1 else "plan",
    )


def _table_or(otherwise: str, table: Table) -> Element:
    return html_table(table) if table.rows else tag("p", otherwise, class_="faint")


def _header(name: str, outcome: Outcome) -> Element:
    priced = outcome.priced
    cost, mesh, limit = priced.cost, priced.program.mesh, outcome.memory_limit
    split = f"{in_seconds(cost.compute_seconds)} compute\n{in_seconds(cost.communication_seconds)} communication"
    figures = [
        ("time", in_seconds(cost.seconds), split),
        ("memory", in_bytes(cost.peak_bytes), "at the peak" + f"\nlimit {in_bytes(limit)}" * (limit < math.inf)),
        ("traffic", in_bytes(cost.wire_bytes), f"in {sum(c.count for c in priced.collectives):,} collectives"),
        ("matmuls", in_flops(cost.flops), ""),
    ]
    tiles = [tag("div", tag("small", label), tag("b", figure), tag("small", more)) for label, figure, more in figures]
    where = f"{mesh.size:,} device{'s' * (mesh.size > 1)} ({describe(mesh)}), {priced.timing.hardware.name}"
    words = tag("h1", name), tag("p", f"{where}. Figures are modelled, per device and step.", class_="faint")
    return tag(
        "header",
        tag("div", words, tag("div", tiles, class_="tiles")),
        tag("figure", mesh_picture(mesh), tag("figcaption", mesh_caption(mesh), class_="faint")),
    )
