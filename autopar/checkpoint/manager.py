"""A run's checkpoints, a folder per step."""

from __future__ import annotations

import functools
import operator
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any, Self, SupportsIndex

from autopar.checkpoint.background import SaveHandle, wait_for_all
from autopar.checkpoint.manifest import MANIFEST, read_manifest
from autopar.checkpoint.saving import save_then
from autopar.checkpoint.storage import Folder, PathLike, open_folder
from autopar.checkpoint.transaction import DEFAULT_TIMEOUT, first_wrong_size, remove_checkpoint
from autopar.errors import CheckpointError
from autopar.mesh.process_mesh import is_int

STEP_FOLDER = re.compile("step-([0-9]{8}|[1-9][0-9]{8,})")


class Manager:
    """Keeps the last few steps of a run, and finds the newest whole one.

    Args:
        path: The run's folder, local or an fsspec URL.
        keep: How many steps to keep, or None for all. Older ones are removed only after a new one is whole.

    Leaving a `with` block waits for a background save.
    """

    def __init__(self, path: PathLike, *, keep: int | None = 3) -> None:
        if keep is not None and not (is_int(keep) and keep > 0):
            raise CheckpointError(f"keep is a number of steps, 1 or more, or None for all; got {keep!r}")
        self._root, self._keep = open_folder(path), keep

    def path(self, step: SupportsIndex) -> str:
        """The folder of a step, to give to `load` or `inspect`."""
        return self._root.locate(f"step-{_checked(step):08d}")

    def save(
        self,
        step: SupportsIndex,
        tree: Any,
        *,
        info: Any = None,
        background: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> SaveHandle:
        """Like `checkpoint.save`, and then removes the earlier steps that are not to be kept."""
        prune = functools.partial(self._prune, _checked(step))
        return save_then(prune, self.path(step), tree, info=info, background=background, timeout=timeout)

    def steps(self) -> list[int]:
        """The whole steps, ascending, once any background save has ended."""
        self.wait()
        return sorted(self._whole(self._present()))

    def latest(self) -> int | None:
        """The newest whole step, once any background save has ended; or None.

        A step is whole if its manifest is sound and each file has its size. The data is verified as it is loaded.
        """
        self.wait()
        return next(self._whole(self._present()), None)

    def wait(self) -> None:
        """Waits for a background save, and raises CheckpointError if it failed."""
        wait_for_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def __repr__(self) -> str:
        return f"Manager({self._root.path!r}, keep={self._keep})"

    def _folder(self, step: int) -> Folder:
        return open_folder(self.path(step))

    def _present(self) -> list[int]:
        """Newest first, whole or not."""
        matches = map(STEP_FOLDER.fullmatch, self._root.names())
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _whole(self, steps: list[int]) -> Iterator[int]:
        for step in steps:
            folder = self._folder(step)
            if not folder.is_file(MANIFEST):  # what an interrupted save leaves
                continue
            try:
                fault = first_wrong_size(folder, read_manifest(folder))
            except CheckpointError as error:
                fault = str(error)
            if fault:
                warnings.warn(f"step {step} is passed over: {fault}", stacklevel=3)
            else:
                yield step

    def _prune(self, saved: int) -> None:
        # Later steps are left alone: after a roll-back, they must not push out the step that was just saved.
        earlier = [step for step in self._present() if step < saved]
        oldest = 0
        if self._keep is not None and len(earlier) >= self._keep:
            kept = [saved, *islice(self._whole(earlier), self._keep - 1)]
            oldest = kept[-1] if len(kept) == self._keep else 0
        for step in earlier:
            folder = self._folder(step)
            if step < oldest or not folder.is_file(MANIFEST):
                remove_checkpoint(folder)


def _checked(step: SupportsIndex) -> int:
    try:
        if not isinstance(step, bool) and (number := operator.index(step)) >= 0:
            return number
    except TypeError:
        pass
    raise CheckpointError(f"a step is an integer, 0 or more, not {step!r:.80}")
