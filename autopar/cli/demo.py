"""Plan a small GPT, train it on all devices, and compare its loss with one device's.

It downloads nothing: the text is the language reference in Python's standard library. With no accelerator, it emulates
CPU devices. The exit status is 1 if the two losses disagree.
"""

import argparse
import sys
from itertools import islice

import jax
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

import autopar as ap
from autopar.cli import demo_task
from autopar.cli.arguments import integer_in
from autopar.cli.devices import EMULATED_BY_DEFAULT, describe, find_devices

_TOLERANCE = 1e-4
# Training compounds differences in rounding, so two correct runs drift apart if they go on for long enough.
_STEPS_JUDGED = 100
_TABLE_ROWS = 11


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps", type=integer_in(1, sys.maxsize), default=100, metavar="N", help="steps to train (default: 100)"
    )
    parser.add_argument(
        "--devices",
        type=integer_in(1, 512),
        metavar="N",
        help=f"devices to use (default: all accelerators, or else {EMULATED_BY_DEFAULT} emulated CPU devices)",
    )
    parser.add_argument(
        "--seed", type=integer_in(0, 2**31 - 1), default=0, metavar="N", help="for weights and batches (default: 0)"
    )


def run(options: argparse.Namespace) -> int:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    devices = find_devices(options.devices)
    console.print(f"Planning a byte-level GPT for {describe(devices)}\n", style="bold")
    plan = plan_step(options.devices)
    console.out(plan.explain())
    console.print("\nTimes in this plan are modelled, not measured.")
    if devices[0].platform == "cpu":
        console.print("Emulated devices share this machine's cores, so splitting makes nothing faster here.")
    else:
        console.print("So small a model may be cheapest unsplit. JAX_PLATFORMS=cpu shows a split on emulated devices.")

    console.print("\nTraining on the Python language reference\n", style="bold")
    planned, single = _train(plan, options.steps, options.seed, console)
    return _compare(planned, single, console)


def plan_step(device_count: int | None = None) -> ap.Plan:
    """Plans the demo's step from shapes alone, for the first `device_count` devices or for all."""
    params, opt_state = jax.eval_shape(demo_task.init_state, jax.random.key(0))
    return ap.plan(demo_task.train_step, params, opt_state, demo_task.BATCH, mesh=device_count, donate_argnums=(0, 1))


def _train(plan: ap.Plan, steps: int, seed: int, console: Console) -> tuple[np.ndarray, np.ndarray]:
    """The loss at each step under `plan`, and on one device, from the same seed and batches."""
    progress = Progress(
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
        console=console,
        transient=True,
    )
    planned, single = [], []
    with progress:
        bar = progress.add_task("compiling", total=steps)
        key = jax.random.key(seed)
        state = jax.block_until_ready(plan.init(demo_task.init_state, key))
        single_state = jax.jit(demo_task.init_state)(key)
        single_step = jax.jit(demo_task.train_step, donate_argnums=(0, 1))
        for tokens in islice(demo_task.batches(seed), steps):
            # Queued steps with collectives can deadlock when emulated devices outnumber cores, so wait for each.
            *state, loss = jax.block_until_ready(plan(*state, tokens))
            *single_state, single_loss = single_step(*single_state, tokens)
            planned.append(float(loss))
            single.append(float(single_loss))
            progress.update(bar, advance=1, description=f"loss {planned[-1]:.4f}, on one device {single[-1]:.4f}")
    return np.array(planned), np.array(single)


def _compare(planned: np.ndarray, single: np.ndarray, console: Console) -> int:
    """Shows the two losses side by side, and returns the exit status."""
    differences = np.abs(planned - single) / single
    table = Table(box=None)
    for heading in ("step", "planned loss", "single-device loss", "relative difference"):
        table.add_column(heading, justify="right")
    for step in np.unique(np.linspace(1, len(single), _TABLE_ROWS, dtype=int)):
        table.add_row(str(step), f"{planned[step - 1]:.6f}", f"{single[step - 1]:.6f}", f"{differences[step - 1]:.1e}")
    console.print(table)

    worst = differences[:_STEPS_JUDGED].max()
    agree = worst <= _TOLERANCE  # false for NaN too
    steps = "all steps" if len(single) <= _STEPS_JUDGED else f"the first {_STEPS_JUDGED} steps"
    console.print(
        f"\nThe losses {'agree' if agree else 'disagree'}: the largest relative difference over {steps} is "
        f"{worst:.1e} (limit {_TOLERANCE:.0e}).",
        style="bold green" if agree else "bold red",
    )
    return 0 if agree else 1
