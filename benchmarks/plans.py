"""Sets autopar beside the standard recipes: compiled traffic, FLOPs and memory, planning time, and step time."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from benchmarks.output import describe_machine
from benchmarks.planning_time import report_planning_time
from benchmarks.quality import report_quality
from benchmarks.setups import emulate
from benchmarks.step_time import MIDDLE, report_step_time
from benchmarks.workloads import WORKLOADS

SECTIONS = ("quality", "planning", "steps")
# What a full run finds at real size. Used only where the run does not compile every recipe.
KNOWN_BEST = {"mlp": "tp_all", "gpt2": "zero1", "llama": "fsdp", "moe": "ep", "resnet": "dp"}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plans", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--best-only", action="store_true", help="of the recipes, compile only the one known as best")
    parser.add_argument("--tiny", action="store_true", help="check that it runs, at sizes whose figures mean nothing")
    options = parser.parse_args(argv)

    size = "tiny" if options.tiny else "real"
    builds = {name: WORKLOADS[name][size] for name in options.workloads}
    emulate(8 if options.tiny else 64)
    describe_machine()
    best = {name: KNOWN_BEST[name] for name in builds}
    if "quality" in options.sections:
        contests = report_quality((build() for build in builds.values()), best if options.best_only else {})
        best = {name: contest.best for name, contest in contests.items()}
    if "planning" in options.sections:
        report_planning_time(best, size)
    if "steps" in options.sections:
        works = (WORKLOADS[name]["tiny"](**({} if options.tiny else MIDDLE[name])) for name in builds)
        report_step_time(works, steps=1 if options.tiny else 9)


if __name__ == "__main__":
    main()
