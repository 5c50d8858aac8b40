"""Fused gradient sync beside a `psum` per leaf: `python -m benchmarks.gradient_sync`."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from benchmarks.output import describe_machine, row, start_table, times

CASES = ((200, 256, 1), (200, 16_384, 1), (8, 524_288, 1), (8, 524_288, 32))
CLOCKS = {"Wall": time.perf_counter, "CPU": time.process_time}
# XLA:CPU merges all-reduces by itself. Turning that off shows what the fusing is worth where a compiler does not.
COMPILERS: dict[str, dict[str, Any]] = {"on": {}, "off": {"xla_disable_hlo_passes": "cpu-all-reduce-combiner"}}


def _per_leaf(grads: Any) -> Any:
    return [lax.psum(leaf, "dp") / lax.axis_size("dp") for leaf in grads]


def _time_in_turns(calls: list[Callable[..., Any]], grads: Any, rounds: int) -> np.ndarray:
    """Seconds by round, call and clock. The order alternates, so that neither call always has the warm cache."""
    samples = np.zeros((rounds, len(calls), len(CLOCKS)))
    for call in calls * 2:
        jax.block_until_ready(call(grads))
    for turn in range(rounds):
        for index in np.roll(range(len(calls)), turn):
            starts = [clock() for clock in CLOCKS.values()]
            jax.block_until_ready(calls[index](grads))
            samples[turn, index] = np.subtract([clock() for clock in CLOCKS.values()], starts)
    return samples


def report_gradient_sync(cases: Iterable[tuple[int, int, int]] = CASES, rounds: int = 30) -> None:
    """A case is the leaves, float32 elements in each, and MiB per bucket. A ratio is the median of the rounds'."""
    mesh = jax.sharding.Mesh(jax.devices(), ("dp",))
    headers = ("Leaves", "Elements each", "Bucket, MiB", "XLA's merging", "All-reduces, per leaf", "All-reduces, fused")
    start_table(f"Fused sync over a psum per leaf, {mesh.size} devices", (*headers, "Per leaf, ms", *CLOCKS))
    for leaves, size, mebibytes in cases:
        fused = functools.partial(ap.optim.sync_gradients, axes="dp", bucket_bytes=mebibytes * 2**20)
        grads = jax.device_put([np.ones(mesh.size * size, np.float32)] * leaves, NamedSharding(mesh, P("dp")))
        for merging, options in COMPILERS.items():
            mapped = [jax.shard_map(fn, mesh=mesh, in_specs=P("dp"), out_specs=P()) for fn in (_per_leaf, fused)]
            compiled = [jax.jit(fn).lower(grads).compile(compiler_options=options) for fn in mapped]
            counts = [(program.as_text() or "").count(" all-reduce(") for program in compiled]
            samples = _time_in_turns(list(compiled), grads, rounds)
            ratios = np.median(samples[:, 1] / samples[:, 0], axis=0)
            row(
                leaves,
                size,
                mebibytes,
                merging,
                *counts,
                f"{1e3 * np.median(samples[:, 0, 0]):.1f}",
                *map(times, ratios),
            )


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    describe_machine()
    report_gradient_sync()
