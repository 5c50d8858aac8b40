"""Meets a memory limit by sharding alone: raises the price of memory until a plan fits, and no further."""

from __future__ import annotations

import math

from autopar.search.sharding import Point, ShardingSearch

# Prices to try in turn, as the share of a step's time that the whole limit is worth.
_RISING_PRICES = (0.03, 0.5, 10.0, 1000.0, 1000.0, 1000.0)
_NARROWINGS = 5
_CLOSE_ENOUGH = 0.003  # of a step's time


def trade_time_for_memory(search: ShardingSearch, fastest: Point, limit: float) -> list[Point]:
    """The plans seen on the way. The best that fits is among them, if one was found."""
    seen = [fastest]
    if fastest.outcome.peak_bytes <= limit:
        return seen
    unit = max(fastest.outcome.seconds, 1e-12) / limit
    over = fastest
    for share in _RISING_PRICES:
        is_new = search.watch(over.outcome)
        if share * unit < over.byte_price or (share * unit == over.byte_price and not is_new):
            continue
        seen.append(under := search.move(over, share * unit))
        if under.outcome.peak_bytes <= limit:
            break
        over = under
    else:
        return seen
    low, high = over.byte_price or under.byte_price / 100, under.byte_price
    repeats = 0
    for _ in range(_NARROWINGS):
        slower = under.outcome.seconds - over.outcome.seconds
        if slower <= _CLOSE_ENOUGH * under.outcome.seconds:
            return seen
        # At the price where the two ends tie, a plan between them wins if there is one.
        tie = slower / (over.outcome.peak_bytes - under.outcome.peak_bytes)
        byte_price = tie if 1.1 * low < tie < high / 1.1 else math.sqrt(low * high)
        seen.append(point := search.move(min(over, under, key=lambda p: _worth(p, byte_price)), byte_price))
        is_new = point.outcome.peak_bytes not in (over.outcome.peak_bytes, under.outcome.peak_bytes)
        if point.outcome.peak_bytes > limit:
            is_new |= (watched := search.watch(point.outcome))
            over, low = point, low if watched else byte_price
        else:
            under, high = min(point, under, key=lambda p: p.outcome.seconds), byte_price
        repeats = 0 if is_new else repeats + 1
        if repeats == 2 or (repeats and byte_price == tie):
            break
    return seen


def _worth(point: Point, byte_price: float) -> float:
    return point.outcome.seconds + byte_price * point.outcome.peak_bytes
