import pytest

from benchmarks.pipelines import SIZES, report_pipelines


@pytest.mark.exhaustive
def test_a_schedule_is_set_beside_the_plan(capsys):
    report_pipelines(dict.fromkeys(SIZES, SIZES["tiny"]), {"1f1b": 1}, rounds=1)
    plan, piped = (line.split(" | ") for line in capsys.readouterr().out.splitlines()[-2:])
    assert (plan[0], plan[2], piped[0], piped[5]) == ("| plan", "1.000x", "| 1f1b", "64")
