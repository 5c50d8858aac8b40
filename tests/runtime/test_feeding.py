import threading

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap

MESH = ap.ProcessMesh.from_shape({"x": 2, "y": 4})


def batch(number):
    return {
        "x": np.full((8, 4), number, "f4"),
        "weight": np.float32(number),
        "keys": jax.random.split(jax.random.key(number), 8),
    }


@pytest.fixture(scope="module")
def plan():
    specs = {"x": P("x", "y"), "weight": P(), "keys": P("y")}
    return ap.plan(
        lambda data: data["x"].sum() * data["weight"], batch(0), mesh=MESH, hardware="cpu", in_specs=(specs,)
    )


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_arrive_in_order_and_in_place(plan, prefetch):
    assert plan.local_rows().tolist() == list(range(8))
    fed = list(plan.feed(map(batch, range(5)), prefetch=prefetch))
    assert [float(plan(data)) for data in fed] == [32 * n * n for n in range(5)]
    assert jax.tree.map(lambda leaf: leaf.sharding, fed[3]) == plan.in_shardings[0]
    assert (jax.random.key_data(fed[3]["keys"]) == jax.random.key_data(batch(3)["keys"])).all()


def test_loading_runs_ahead_by_the_prefetch_and_stops_with_the_loop(plan):
    loaded, third = [], threading.Event()

    def source():
        while True:
            loaded.append(threading.current_thread())
            if len(loaded) == 3:
                third.set()
            yield batch(0)

    fed = plan.feed(source(), prefetch=2)
    next(fed)
    assert third.wait(60)
    fed.close()
    loaded[0].join(60)
    assert not loaded[0].is_alive()
    assert len(loaded) == 3


def test_a_loader_may_reuse_its_buffer(plan):
    def source(data):
        for number in range(4):
            data["x"][:] = number
            yield data

    assert [float(data["x"][0, 0]) for data in list(plan.feed(source(batch(0))))] == [0, 1, 2, 3]


def test_errors_of_the_loader_reach_the_loop_after_the_good_batches(plan):
    fed = plan.feed(batch(1 // n) for n in (1, 0))
    assert float(next(fed)["weight"]) == 1
    with pytest.raises(ZeroDivisionError):
        next(fed)


def test_a_short_batch_names_its_leaf(plan):
    with pytest.raises(ap.PlanError, match=r"data/x was planned as f32\[8,4\] but is f32\[3,4\]"):
        next(plan.feed([batch(0) | {"x": np.ones((3, 4), "f4")}]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"prefetch": -1}, "prefetch"), ({"batch_axis": 2}, "dimension 2"), ({"argnum": 1}, "argnum")],
)
def test_bad_options_are_refused_at_once(plan, options, cause):
    with pytest.raises(ap.PlanError, match=cause):
        plan.feed([], **options)
