"""A pipeline's schedule, as a picture."""

from typing import NamedTuple


class Slot(NamedTuple):
    """One piece of work on one stage."""

    stage: int
    """The row: a sub-mesh."""
    chunk: int
    microbatch: int
    phase: str
    """One of "prepare", "forward", "backward" and "update"."""
    start: float
    """Seconds from the start of the step."""
    stop: float
