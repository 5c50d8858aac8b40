"""Steps run on emulated devices: a plan for this CPU beside the recipes."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.output import row, start_table, times
from benchmarks.quality import PROPAGATED
from benchmarks.setups import plan_workload
from benchmarks.usage import Usage, metered
from benchmarks.workloads import Strategy, Workload

# Changes to the tiny sizes, so that a step takes a fraction of a second on two cores.
MIDDLE: dict[str, dict[str, Any]] = {
    "mlp": dict(blocks=2, width=512, hidden=2048, batch=64),
    "gpt2": dict(layers=2, width=128, heads=4, vocab=2053, batch=16, seq=128),
    # CPUs emulate bf16, which would then be most of the step.
    "llama": dict(layers=2, width=256, hidden=768, vocab=2048, batch=8, seq=128, dtype=jnp.float32),
    "moe": dict(layers=1, width=256, hidden=512, experts=8, vocab=1024, batch=8, seq=128),
    "resnet": dict(channels=(16, 32, 64), image=64, classes=100, batch=32),
}
PLANNED = "autopar"


class _Loop:
    """A compiled training step with its state and batch in place."""

    def __init__(self, step: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._step, self._state, self._batch = step, args[:2], args[2]

    def advance(self) -> None:
        self._state = jax.block_until_ready(self._step(*self._state, self._batch))[:2]


def _recipe_loop(work: Workload, strategy: Strategy, data: tuple[Any, ...]) -> _Loop:
    compiled = work.jit(strategy).lower(*data).compile()
    shardings = compiled.input_shardings[0]

    def step(*args: Any) -> Any:
        # With no output specs, state may come back in another layout, and a loop has to move it.
        return compiled(*jax.device_put(args, shardings))

    return _Loop(compiled if strategy.out_specs else step, jax.device_put(data, shardings))


def time_steps(work: Workload, steps: int) -> dict[str, tuple[float, float]]:
    """The median CPU and wall seconds of a step under each layout. They take turns, so that all meet the same noise."""
    data = jax.device_get(jax.jit(work.init)(jax.random.key(0)))
    plan = plan_workload(work, hardware=None)
    strategies = {**work.recipes, PROPAGATED: work.recipes["fsdp"].inputs_only()}
    loops = {PLANNED: _Loop(plan, plan.shard(*data))} | {n: _recipe_loop(work, s, data) for n, s in strategies.items()}
    for loop in [*loops.values()] * 2:
        loop.advance()
    samples: dict[str, list[Usage]] = {name: [] for name in loops}
    for _ in range(steps):
        for name, loop in loops.items():
            samples[name].append(metered(loop.advance)[1])
    return {
        name: (statistics.median(u.cpu_seconds for u in usages), statistics.median(u.wall_seconds for u in usages))
        for name, usages in samples.items()
    }


def report_step_time(works: Iterable[Workload], steps: int) -> None:
    headers = ("Workload", "Layout", "CPU ms", "autopar over it", "Wall ms", "autopar over it")
    start_table("Step time on emulated devices", headers)
    for work in works:
        medians = time_steps(work, steps)
        our_cpu, our_wall = medians.pop(PLANNED)
        row(work.name, f"**{PLANNED}**", f"{our_cpu * 1e3:.0f}", "", f"{our_wall * 1e3:.0f}", "")
        for name, (cpu, wall) in medians.items():
            label = name if name == PROPAGATED else f"`{name}`"
            row("", label, f"{cpu * 1e3:.0f}", times(our_cpu / cpu), f"{wall * 1e3:.0f}", times(our_wall / wall))
