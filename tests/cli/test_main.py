import pytest

from autopar.cli import demo
from autopar.cli.main import main
from autopar.errors import SpecError, listing


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["--help"], ["demo", "Plan a small GPT", "plan", "hardware"]),
        (["demo", "--help"], ["downloads nothing", "--steps", "--devices"]),
        (["plan", "--help"], ["llama3-405b", "tpu-v5p", "90% of", "\n  autopar plan llama3-8b --devices 64"]),
        (["hardware", "--help"], ["measure", "\n  autopar hardware show h100"]),
    ],
)
def test_help(argv, expected, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    with pytest.raises(SystemExit) as stopped:
        main(argv)
    assert stopped.value.code == 0
    output = capsys.readouterr().out
    assert [words for words in expected if words not in output] == []


@pytest.mark.parametrize(
    ("argv", "status", "message"),
    [
        ([], 2, "required: COMMAND; see `autopar --help`"),
        (["deno"], 2, "invalid choice: 'deno'"),
        (["demo", "--fast"], 2, "--fast"),
        (["demo", "--steps", "0"], 2, "--steps: expected an integer of 1 or more, but got '0'"),
        (["demo", "--steps", "many"], 2, "got 'many'; see `autopar demo --help`"),
        (["demo", "--devices", "-2"], 2, "--devices: expected an integer of 1 or more"),
        (["demo", "--seed", str(2**64)], 2, "--seed: expected at most 2147483647"),
        (["demo", "--devices", "9"], 1, "9 devices were asked for, but JAX has 8 emulated CPU devices"),
    ],
)
def test_bad_input_gives_one_line(argv, status, message, capsys):
    assert main(argv) == status
    output, errors = capsys.readouterr()
    assert output == ""
    assert errors.startswith("autopar: error: ")
    assert message in errors
    assert errors.count("\n") == 1


def raising(error):
    def run(options):
        raise error

    return run


@pytest.mark.parametrize(
    ("error", "status", "errors"),
    [
        (SpecError(listing("bad pins", ["a is odd", "b too"])), 1, "autopar: error: bad pins: a is odd; b too\n"),
        (FileNotFoundError(2, "No such file", "x"), 1, "autopar: error: [Errno 2] No such file: 'x'\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_failing_command_shows_no_traceback(error, status, errors, capsys, monkeypatch):
    monkeypatch.setattr(demo, "run", raising(error))
    assert main(["demo"]) == status
    assert capsys.readouterr().err == errors


def test_a_bug_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(demo, "run", raising(KeyError("bug")))
    with pytest.raises(KeyError, match="bug"):
        main(["demo"])
