"""Imports the user's `module:function`, and reports its failures by file and line."""

import difflib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from autopar.errors import AutoparError
from autopar.graph.origin import line_of_error

_CALLERS = ("autopar.cli.", "contextlib", "importlib")


@contextmanager
def blamed_on_user(doing: str) -> Iterator[None]:
    """Turns whatever the user's code raises into an `AutoparError` that names the place."""
    arguments, sys.argv = sys.argv, sys.argv[:1]  # a script that reads its own options must not see ours
    try:
        yield
    except (Exception, SystemExit) as error:
        raise AutoparError(_describe(error, doing)) from error
    finally:
        sys.argv = arguments


def find_function(target: str) -> Callable[..., Any]:
    """What `package.module:function` or `path/to/file.py:function` names."""
    where, _, name = target.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise AutoparError(f"expected module:function or file.py:function, but got {target!r}")
    is_path = where.lower().endswith(".py") or "/" in where or os.sep in where
    found: Any = _import_file(Path(os.path.expanduser(where))) if is_path else _import_module(where)
    for part in name.split("."):
        with blamed_on_user(f"looking for {name}"):
            exists = hasattr(found, part)
        if not exists:
            close = difflib.get_close_matches(part, dir(found), n=1)
            raise AutoparError(f"{where} has no {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        found = getattr(found, part)
    if not callable(found):
        raise AutoparError(f"{target} is a {type(found).__name__}, but must be a function")
    return found


def _import_module(name: str) -> ModuleType:
    if not all(name.split(".")):
        raise AutoparError(f"{name!r} is not the name of a module")
    # As `python -m` does, but an installed command does not.
    sys.path.insert(0, os.getcwd())
    with blamed_on_user(f"importing {name}"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    raise AutoparError(f"there is no module {name!r}, in the current folder or installed")


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise AutoparError(f"there is no file {path}")
    path = path.absolute()
    # The file's neighbours must import, as under `python file.py`; a file in a package needs the package's name.
    packages = next(i for i, folder in enumerate(path.parents) if not (folder / "__init__.py").is_file())
    sys.path[:0] = [str(path.parents[packages]), os.getcwd()]
    name = ".".join([*path.parts[-packages - 1 : -1], path.stem])
    while name in sys.modules or name in sys.stdlib_module_names:  # such as a file called types.py
        name += "_"
    if (spec := importlib.util.spec_from_file_location(name, path)) is None or spec.loader is None:
        raise AutoparError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with blamed_on_user(f"importing {path.name}"):
        spec.loader.exec_module(module)
    return module


def _describe(error: BaseException, doing: str) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_CALLERS):
        frames = frames.tb_next
    place = line_of_error(error.with_traceback(frames))
    # JAX follows the cause with paragraphs of advice.
    message = str(error) if isinstance(error, AutoparError) else str(error).strip().partition("\n")[0]
    if isinstance(error, SyntaxError) and error.filename:
        place, message = f"{error.filename}:{error.lineno}", error.msg
    if not isinstance(error, AutoparError):
        message = f"{type(error).__name__} while {doing}" + (f": {message}" if message else "")
    located = message if not place or message.startswith(place) else f"{place}: {message}"
    return located.removeprefix(os.getcwd() + os.sep)
