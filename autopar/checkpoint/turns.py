"""Keeps threads that read small blocks from fighting over the interpreter's lock, which doubles their time."""

from __future__ import annotations

import threading
import time
from collections.abc import Generator, Sequence

_LARGE_BLOCK_BYTES = 1 << 20  # reading, checking and copying one mostly runs outside the interpreter
_TRIAL_SECONDS = 0.05
_BUSY_SHARE = 0.2


def in_turn(turn: threading.Lock, block_bytes: Sequence[int]) -> Generator[int, None, None]:
    """Counts through the leaves, holding `turn` until one has large blocks or the thread mostly waits for storage."""
    done = 0
    if block_bytes and block_bytes[0] < _LARGE_BLOCK_BYTES:
        with turn:
            start, cpu_start = time.perf_counter(), time.thread_time()
            while done < len(block_bytes) and block_bytes[done] < _LARGE_BLOCK_BYTES:
                yield done
                done += 1
                elapsed = time.perf_counter() - start
                if elapsed > _TRIAL_SECONDS and time.thread_time() - cpu_start < _BUSY_SHARE * elapsed:
                    break
    yield from range(done, len(block_bytes))
