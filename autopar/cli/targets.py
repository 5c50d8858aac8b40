"""Turns what follows `autopar plan` into a step with its arguments."""

import difflib
import inspect
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, final

from autopar.cli.config_file import read_config
from autopar.cli.user_code import blamed_on_user, find_function
from autopar.errors import AutoparError
from autopar.models import gpt2
from autopar.models.catalogue import CONFIGS
from autopar.models.training import Model
from autopar.planning.decorator import Parallelized

DEFAULT_LENGTH = 4096
DEFAULT_TOKENS_PER_DEVICE = 8192


class Sizes(NamedTuple):
    """As the command line gives them. A user's function receives those that it has parameters for."""

    devices: int | None
    batch: int | None
    seq_len: int | None


@final
@dataclass(frozen=True)
class Workload:
    """A step to plan, with its abstract arguments.

    Attributes:
        options: For `autopar.plan`, where the step brings its own.
        model: The parts that the step is made of, unless it is the user's. The batch is then the last of `args`.
    """

    step: Callable[..., Any]
    args: tuple[Any, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    model: Model | None = None


def load_workload(target: str, sizes: Sizes, devices_present: Callable[[], int]) -> Workload:
    config = _BY_PLAIN_NAME.get(_plain(target))
    path = Path(os.path.expanduser(target))
    if config is not None and os.path.isfile(path / "config.json") and read_config(path / "config.json") != config:
        raise AutoparError(f"{target} is a built-in model and also a folder with another; write ./{target} for that")
    if config is None:
        if not os.path.exists(path) and ":" in target.removeprefix(path.drive):
            return _from_function(target, sizes)
        config = read_config(_config_path(target, path))
    model = Model.of(config)
    length = sizes.seq_len or min(DEFAULT_LENGTH, model.context_length)
    if isinstance(config, gpt2.Config) and length > model.context_length:
        raise AutoparError(f"--seq-len is {length}, but {target} has only {model.context_length} positions")
    sequences = sizes.batch or (sizes.devices or devices_present()) * max(DEFAULT_TOKENS_PER_DEVICE // length, 1)
    args = (model.params, model.opt_state, model.batch(sequences, length))
    return Workload(model.train_step, args, model=model)


def _plain(name: str) -> str:
    return re.sub("[-_ ]", "", name.lower())


_BY_PLAIN_NAME = {_plain(name): config for name, config in CONFIGS.items()} | {"gpt2small": CONFIGS["gpt2"]}


def _config_path(target: str, path: Path) -> Path:
    if path.suffix.lower() == ".py":
        raise AutoparError(f"name the function that returns the step and its arguments, as in {target}:build")
    if target and os.path.isdir(path):
        found = sorted((file for file in path.iterdir() if file.name.lower() == "config.json"), reverse=True)
        if not found:
            raise AutoparError(f"the folder {target} has no config.json")
        return found[0]
    if target and os.path.exists(path):
        return path
    if path.suffix.lower() == ".json":
        raise AutoparError(f"there is no file {target}")
    close = difflib.get_close_matches(target.lower(), CONFIGS, n=1)
    raise AutoparError(
        f"{target!r} is no built-in model, file or folder; "
        + (f"did you mean {close[0]!r}? Give" if close else "give")
        + f" one of {', '.join(CONFIGS)}, a config.json on this machine, or module:function"
    )


def _from_function(target: str, sizes: Sizes) -> Workload:
    build = find_function(target)
    keywords = _keywords_for(build, target, sizes)
    with blamed_on_user(f"calling {target}"):
        result = build(**keywords)
    if not isinstance(result, tuple | list) or len(result) < 2 or not callable(result[0]):
        raise AutoparError(f"{target} must return (step, args), with args a tuple, but gave a {type(result).__name__}")
    step, *args = result
    # `step, (a, b)` and `step, a, b` both read naturally. A lone tuple is one argument only if the step says so.
    if len(args) == 1 and type(args[0]) in (tuple, list) and (_accepts(step, args[0]) or not _accepts(step, args)):
        args = args[0]
    if not _accepts(step, args):
        raise AutoparError(f"the step of {target} takes {inspect.signature(step)}, but args holds {len(args)}")
    if isinstance(step, Parallelized):
        form, _ = step._bind(tuple(args), {})
        return Workload(form._fn, tuple(args), form._options)
    return Workload(step, tuple(args))


def _keywords_for(build: Callable[..., Any], target: str, sizes: Sizes) -> dict[str, int]:
    with blamed_on_user(f"inspecting {target}"):
        parameters = inspect.signature(build).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    given = {name: size for name, size in sizes._asdict().items() if size is not None}
    keywords = {name: size for name, size in given.items() if takes_all or name in parameters}
    if lost := [name for name in given if name not in keywords and name != "devices"]:
        raise AutoparError(f"{_option(lost[0])} would have no effect, as {target} has no parameter {lost[0]!r}")
    needed = [
        name
        for name, p in parameters.items()
        if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and name not in keywords
    ]
    if foreign := [name for name in needed if name not in Sizes._fields]:
        raise AutoparError(
            f"{target} needs {', '.join(foreign)}; name not the step, but a function that returns (step, args)"
        )
    if needed:
        raise AutoparError(f"{target} needs {' and '.join(map(_option, needed))}")
    return keywords


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _accepts(step: Callable[..., Any], args: Any) -> bool:
    try:
        signature = inspect.signature(step)
    except (TypeError, ValueError):
        return True
    try:
        signature.bind(*args)
    except TypeError:
        return False
    return True
