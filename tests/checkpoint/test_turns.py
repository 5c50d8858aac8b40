import itertools
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from autopar.checkpoint import turns

SMALL, LARGE = 1 << 10, 1 << 20


@pytest.mark.parametrize(
    ("sizes", "cpu_share", "held"),
    [
        ([], 1, []),
        ([SMALL] * 3, 1, [True, True, True]),
        ([SMALL] * 3, 0.01, [True, False, False]),
        ([SMALL, LARGE, SMALL], 1, [True, False, False]),
        ([LARGE, SMALL], 1, [False, False]),
    ],
)
def test_the_turn_is_kept_only_while_small_blocks_keep_the_thread_busy(monkeypatch, sizes, cpu_share, held):
    clock = SimpleNamespace(perf_counter=itertools.count().__next__, thread_time=itertools.count(0, cpu_share).__next__)
    monkeypatch.setattr(turns, "time", clock)
    turn = threading.Lock()
    assert [(number, turn.locked()) for number in turns.in_turn(turn, sizes)] == list(enumerate(held))
    assert not turn.locked()


def test_a_reader_that_stops_early_gives_up_its_turn():
    turn = threading.Lock()
    with closing(turns.in_turn(turn, [SMALL] * 2)) as numbers:
        next(numbers)
        assert turn.locked()
    assert not turn.locked()
