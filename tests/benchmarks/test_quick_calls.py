"""The quick way of calling, which the dispatch benchmark times, keeps the checks of the slow way."""

import jax
import numpy as np
import pytest

import autopar as ap

ONES = np.ones(8, np.float32)


@pytest.mark.parametrize("decorated", [False, True], ids=["plan", "parallelize"])
def test_a_warm_step_still_checks_its_arguments(decorated):
    step = ap.parallelize(lambda x, state: (state["w"] + x, None), mesh=1, donate_argnums=1)
    plan = step.plan(ONES, {"w": ONES})
    call = step if decorated else plan
    for batch in (ONES, plan.shard(ONES)[0]):
        w = plan.shard(ONES)[0]
        call(batch, {"w": w})
        with pytest.raises(ap.PlanError, match="state/w was deleted"):
            call(batch, {"w": w})
    np.testing.assert_array_equal(call(batch, {"w": batch})[0], 2 * ONES)
    with pytest.raises(ap.PlanError, match="state/w is missing"):
        plan(ONES, {"v": plan.shard(ONES)[0]})


def test_a_step_that_returns_nothing_runs_once_per_call():
    seen = []
    step = ap.parallelize(lambda x: jax.debug.callback(seen.append, x.sum()), mesh=1)
    (x,) = step.plan(ONES).shard(ONES)
    assert [step(x), step(x), step.plan(x)(x)] == [None] * 3
    jax.effects_barrier()
    assert len(seen) == 3
