"""A pipeline as HTML: its figures, its timeline and the plan of each stage."""

from __future__ import annotations

from collections.abc import Sequence

from autopar.cost.outcome import Outcome
from autopar.markup import Content, tag
from autopar.report.pictures.frame import fragment, html_table, page, section
from autopar.report.pictures.plan_page import plan_view
from autopar.report.pictures.schedule import schedule_picture
from autopar.report.pictures.tree import Drawings
from autopar.report.tables import Table
from autopar.report.timeline import Slot

_Rows = Sequence[Sequence[str]]
_Stages = Sequence[tuple[str, Outcome]]


def pipeline_page(title: str, summary: str, table: _Rows, slots: Sequence[Slot], stages: _Stages) -> str:
    """A whole page. `summary` keeps its lines and spacing, and the first row of `table` is its header."""
    return page(title, _content(title, summary, table, slots, stages))


def pipeline_fragment(title: str, summary: str, table: _Rows, slots: Sequence[Slot], stages: _Stages) -> str:
    """The same for a notebook."""
    return fragment(_content(title, summary, table, slots, stages))


def _content(title: str, summary: str, table: _Rows, slots: Sequence[Slot], stages: _Stages) -> Content:
    drawings = Drawings()
    return [
        tag("h1", title),
        tag("pre", summary),
        section("Timeline", schedule_picture(slots)) if slots else None,
        section("Stages", html_table(Table(table[0], table[1:]))) if table else None,
        [section(name, plan_view([(name, outcome)], drawings), is_open=False) for name, outcome in stages],
        drawings.definitions(),
    ]
