"""Kills saves at chosen lines. It is a program of its own, since a process whose JAX has started cannot fork."""

import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np

from autopar import checkpoint

WATCHED = ("storage.py", "transaction.py", "data_files.py", "manager.py")


def state(version):
    return {"w": np.full((3, 4000), version, np.float32), "n": version}


def run(save, kill_at=None):
    """Counts the lines of the writing code that `save` runs, and dies at one of them."""
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        lines += event == "line"
        if lines == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code.co_filename.endswith(WATCHED) else None

    sys.settrace(trace)
    save()
    sys.settrace(None)
    return lines


def outcomes(root, kills):
    """For each kill: the signal, the version that then loads, and whether the next save leaves nothing stale."""
    results = []
    for managed in (False, True):
        folder = root / str(managed)
        manager = checkpoint.Manager(folder, keep=1)

        def save(version, folder=folder, manager=manager, managed=managed):
            return manager.save(version, state(version)) if managed else checkpoint.save(folder, state(version))

        save(0)
        lines = run(lambda: save(1))
        for trial, line in enumerate(random.Random(0).sample(range(1, lines), kills)):
            old = 2 * trial + 1
            if not (child := os.fork()):
                try:
                    run(lambda old=old: save(old + 1), line)
                finally:
                    os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            loaded = checkpoint.load(manager.path(manager.latest()) if managed else folder)
            np.testing.assert_equal(loaded, state(int(loaded["n"])))
            save(old + 2)
            results.append([managed, status, int(loaded["n"]) - old, len(list(folder.rglob("*"))) == 2 + managed])
    return results


if __name__ == "__main__":
    print(json.dumps(outcomes(Path(sys.argv[1]), int(sys.argv[2]))))
