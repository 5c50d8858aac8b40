"""Reads the command line, runs a subcommand, and turns bad input into one line of error."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn, final

from autopar.cli import checkpoint, demo
from autopar.errors import AutoparError

# A subcommand is a module with `add_arguments(parser)` and `run(options) -> int`. Its docstring is its help.
_COMMANDS = {"demo": demo, "checkpoint": checkpoint}

_FAILED, _BAD_USAGE, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `autopar` command on `argv`, by default the process's own arguments, and returns its exit status."""
    try:
        options = _parser().parse_args(argv)
        return _COMMANDS[options.command].run(options)
    except _UsageError as error:
        _report(error)
        return _BAD_USAGE
    except (AutoparError, OSError) as error:
        _report(error)
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED


@final
class _UsageError(AutoparError):
    """The command line itself is malformed."""


@final
class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse would print the whole usage first, and exit the process.
        raise _UsageError(f"{message}; see `{self.prog} --help`")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="autopar",
        description="An automatic SPMD planner for JAX: write a training step for one device, and run it on a mesh.",
        epilog="`autopar COMMAND --help` describes a command and its options.",
    )
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        description = module.__doc__ or ""
        module.add_arguments(commands.add_parser(name, help=description.partition("\n")[0], description=description))
    return parser


def _report(error: Exception) -> None:
    line = "; ".join(part.strip() for part in str(error).replace(":\n", ":").splitlines())
    print("autopar: error:", *line.split(), file=sys.stderr)
