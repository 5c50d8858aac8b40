import jax
import pytest

from autopar.report.verification import Comparison
from tests.planning.helpers import GRID, f32, layer, plan_on_grid, step, step_args


@pytest.mark.parametrize("mesh", [GRID, 1], ids=["grid", "one device"])
def test_predictions_match_the_compiled_program(mesh):
    plan = plan_on_grid(step, *step_args(), mesh=mesh, donate_argnums=(0, 1))
    report = plan.verify()
    assert (report.wire_bytes.predicted, report.flops.predicted) == (plan.cost.wire_bytes, plan.cost.flops)
    assert (report.wire_bytes.compiled > 0) == (mesh == GRID)
    assert (report.wire_bytes.ratio, report.flops.ratio) == pytest.approx((1, 1))
    assert 0.4 < report.peak_bytes.ratio < 2
    assert [line.split()[0] for line in str(report).splitlines()] == ["predicted", "traffic", "matmuls", "memory"]


@pytest.mark.parametrize("mesh", [GRID, 1], ids=["grid", "one device"])
def test_loops_count_every_trip(mesh):
    def layers(ws, x):
        return jax.lax.scan(lambda h, w: (layer(w, h), None), x, ws)[0].sum()

    report = plan_on_grid(jax.grad(layers), f32(5, 16, 16), f32(8, 16), mesh=mesh).verify()
    assert (report.wire_bytes.ratio, report.flops.ratio, report.notes) == (pytest.approx(1), 1, ())


def test_verify_works_after_the_plan_has_run_and_twice():
    plan = plan_on_grid(step, *step_args())
    plan(*step_args())
    assert plan.verify() == plan.verify()


def test_ratios_with_nothing_compiled():
    assert (Comparison(0, 0).ratio, Comparison(1, 0).ratio) == (1, float("inf"))
