"""Where in the user's source an op came from."""

from __future__ import annotations

import os
import sysconfig
from dataclasses import dataclass
from typing import Any

import jax

_JAX = os.path.dirname(jax.__file__) + os.sep
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})


@dataclass(frozen=True, eq=False, slots=True)
class Origin:
    """JAX's record of one equation. A traceback ends at the nearest `jit` or loop, so `caller` continues it."""

    traceback: Any = None
    name_stack: Any = None
    caller: Origin | None = None

    def line(self) -> str:
        """`file:line` of the innermost frame that is the user's own or, failing that, not JAX's; else empty."""
        fallback = ""
        origin: Origin | None = self
        while origin:
            for frame in origin.traceback.frames if origin.traceback else ():
                if frame.function_name == TRACING_ENTRY:
                    break
                if not frame.file_name.startswith((_JAX, "<frozen", *_INSTALLED)):
                    return f"{frame.file_name}:{frame.line_num}"
                if not fallback and not frame.file_name.startswith(_JAX):
                    fallback = f"{frame.file_name}:{frame.line_num}"
            origin = origin.caller
        return fallback


# Frames outside this function belong to whoever asked for the plan, not to the step.
TRACING_ENTRY = "planned_function"
UNKNOWN = Origin()
