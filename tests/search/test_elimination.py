from itertools import combinations, product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from autopar.search import elimination
from autopar.search.elimination import Eliminator


def total(tables, scopes, choices):
    return sum(table[tuple(choices[v] for v in scope)] for table, scope in zip(tables, scopes, strict=True))


@given(st.lists(st.integers(1, 3), min_size=2, max_size=6), st.integers(0, 2**32 - 1))
def test_finds_the_minimum_that_brute_force_finds(sizes, seed):
    rng = np.random.default_rng(seed)
    scopes = [(v,) for v in range(len(sizes))]
    scopes += [tuple(rng.choice(len(sizes), 2, replace=False).tolist()) for _ in range(2 * len(sizes))]
    shared = {}  # tables of one shape are often the same object, as in repeated layers
    shapes = [tuple(sizes[v] for v in scope) for scope in scopes]
    tables = [shared.setdefault((shape, rng.integers(2)), rng.random(shape)) for shape in shapes]
    eliminator = Eliminator(sizes, scopes)
    best = min(total(tables, scopes, choices) for choices in product(*map(range, sizes)))
    assert eliminator.is_exact
    assert np.isclose(total(tables, scopes, eliminator.solve(tables)), best)


def test_a_graph_too_wide_for_exact_tables_is_still_solved():
    count, choices = 14, 5
    assert choices**count > 1000 * elimination._MAX_TABLE
    scopes = [(v,) for v in range(count)] + list(combinations(range(count), 2))
    prefers_three, disagreement = np.array([1.0, 1, 1, 0, 1]), 1 - np.eye(choices)
    eliminator = Eliminator([choices] * count, scopes)
    assert not eliminator.is_exact
    assert eliminator.solve([prefers_three if len(s) == 1 else disagreement for s in scopes]) == [3] * count
