import shlex
import sys

import pytest

from autopar.cli.main import main


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty current folder. What is imported from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__file__")):
            del sys.modules[name]


@pytest.fixture
def output_of(capsys):
    """Runs a command that must succeed."""

    def run(command):
        status = main(shlex.split(command))
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed

    return run


@pytest.fixture
def error_of(capsys):
    """Runs a command that must fail with one line of error and no other output."""

    def run(command, status=1):
        assert main(shlex.split(command)) == status
        output, errors = capsys.readouterr()
        assert output == ""
        assert errors.startswith("autopar: error: ")
        assert errors.count("\n") == 1
        return errors

    return run
