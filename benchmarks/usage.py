"""The time and memory that a piece of work takes."""

from __future__ import annotations

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Usage:
    wall_seconds: float
    cpu_seconds: float  # of all threads
    peak_bytes: int  # the process's largest resident size so far
    added_bytes: int  # how far the work raised that peak


def metered(work: Callable[[], T]) -> tuple[T, Usage]:
    before = _peak_resident_bytes()
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    after = _peak_resident_bytes()
    return result, Usage(wall, cpu, after, after - before)


def in_fresh_process(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Calls a module-level function where every cache, JAX's and autopar's alike, is cold."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def _peak_resident_bytes() -> int:
    if sys.platform == "linux":
        # There `ru_maxrss` survives `exec`, so a child would report its parent's peak.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
