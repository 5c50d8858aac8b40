"""The import benchmark runs. Nothing here asserts a time."""

import pytest

from benchmarks import importing


@pytest.mark.slow
def test_it_reports_each_statement(capsys):
    importing.main(["--rounds", "1"])
    text = capsys.readouterr().out
    assert all(f"| `{statement}` |" in text for statement in (importing.BASE, *importing.STATEMENTS))
