"""Making a set of new files the folder's checkpoint, all at once or not at all.

Each process writes under a random token of its own, so no file of the checkpoint in place is ever touched, and the
first process swaps the manifest last. Processes talk through the folder, since a background thread must not run
collectives. "I have ended" is said by removing a marker, which works on a full disk too.
"""

from __future__ import annotations

import json
import os
import re
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from autopar.checkpoint import manifest
from autopar.checkpoint.data_files import THREADS, Part, Written, write_parts
from autopar.checkpoint.manifest import MANIFEST, MANIFEST_LIMIT, Block, DataFile, Manifest
from autopar.checkpoint.progress import progress
from autopar.checkpoint.source import LeafInfo
from autopar.checkpoint.storage import Folder
from autopar.errors import CheckpointError

DEFAULT_TIMEOUT = 1800.0
_OURS = re.compile(r"autopar-([0-9a-f]{16})(?:-\d+\.safetensors|\.pending|\.receipt|\.tmp)")


class Transaction:
    """One process's share of one save: `begin`, then `join` if there are others, then `run` or `abandon`."""

    def __init__(self, folder: Folder, *, index: int = 0, count: int = 1, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.folder = folder
        self.token = os.urandom(8).hex()
        self._index, self._count, self._timeout = index, count, timeout
        self._tokens = [self.token]
        self._held = ExitStack()

    def begin(self) -> None:
        self.folder.create()
        if self._index == 0:
            self._held.enter_context(self.folder.locked())
            if self.folder.is_file(MANIFEST) and not _manifest_is_ours(self.folder):
                raise CheckpointError(f"{self.folder.locate(MANIFEST)} is not autopar's; save to another folder")
        if self._count > 1:
            self.folder.write(_marker(self.token), [])
            self._held.callback(_remove_quietly, self.folder, [_marker(self.token)])

    def join(self, tokens: Sequence[str]) -> None:
        """Takes the token of every process, after each has begun."""
        self._tokens = list(tokens)

    def abandon(self) -> None:
        self._held.close()

    def run(
        self,
        leaves: Mapping[str, LeafInfo],
        parts: Sequence[Part],
        info: Any,
        *,
        show_progress: bool = True,
        threads: int = THREADS,
        after_commit: Callable[[], None] | None = None,
    ) -> None:
        """Returns once the new checkpoint is whole and durable. Only the first process calls `after_commit`."""

        def write() -> Written:
            total = sum(part.nbytes for part in parts)
            with progress("Saving", total, enabled=show_progress and self._index == 0) as advance:
                return write_parts(self.folder, f"autopar-{self.token}", parts, advance, threads)

        if self._index:
            self._follow(write)
            return
        with self._held:
            committed = self._lead(write, leaves, info)
            try:
                for name in self.folder.names():
                    if _OURS.fullmatch(name) and name not in committed.files and name != _marker(self.token):
                        self.folder.remove(name)
                if after_commit:
                    after_commit()
            except CheckpointError as error:
                warnings.warn(f"the checkpoint is saved, but old files remain: {error}", stacklevel=2)

    def _lead(self, write: Callable[[], Written], leaves: Mapping[str, LeafInfo], info: Any) -> Manifest:
        swapping = False
        try:
            shares = [write()]
            deadline = time.monotonic() + self._timeout
            shares += [self._collect(process, deadline) for process in range(1, self._count)]
            whole = _assemble(leaves, shares, info)
            data = manifest.encode(whole)
            if len(data) > MANIFEST_LIMIT:
                raise CheckpointError(f"the manifest would have {len(data):,} bytes; keep `info` small")
            if self._count > 1:  # had they split a leaf differently, blocks would overlap or be missing
                manifest.decode(data, "what the processes wrote")
            if fault := first_wrong_size(self.folder, whole):
                raise CheckpointError(f"{fault}; is another job saving to this folder?")
            swapping = True
            self.folder.replace(MANIFEST, data, f"autopar-{self.token}.tmp")
        except BaseException:
            # A swap that raised may have happened all the same, and then its files must stay.
            with suppress(CheckpointError):
                if not (swapping and self._is_committed()):
                    self._discard(self._tokens)
            raise
        return whole

    def _collect(self, process: int, deadline: float) -> Written:
        self._await(process, deadline)
        name = f"autopar-{self._tokens[process]}.receipt"
        if not self.folder.is_file(name):
            raise CheckpointError(
                f"nothing was saved: process {process} failed, or does not see the same {self.folder.path} as "
                "process 0; read its error, and save to a folder that all processes share"
            )
        receipt = manifest.unseal(self.folder.read(name, MANIFEST_LIMIT), self.folder.locate(name))
        if "error" in receipt:
            raise CheckpointError(f"nothing was saved: process {process} failed: {receipt['error']}")
        return Written(
            {file: DataFile(*fields) for file, fields in receipt["files"].items()},
            [
                (path, Block(tuple(start), tuple(shape), file, offset, tuple(sums)))
                for path, (start, shape, file, offset, sums) in receipt["blocks"]
            ],
        )

    def _follow(self, write: Callable[[], Written]) -> None:
        def report(**receipt: Any) -> None:
            self.folder.replace(f"autopar-{self.token}.receipt", manifest.seal(receipt), f"autopar-{self.token}.tmp")

        failure = None
        with self._held:
            try:
                written = write()
                report(files=written.files, blocks=written.blocks)
            except Exception as error:
                failure = error
                with suppress(CheckpointError):
                    report(error=str(error))
        # After a timeout the files stay, as the first process may yet commit them.
        self._await(0, time.monotonic() + self._timeout)
        if not self._is_committed():
            self._discard([self.token])
            raise failure or CheckpointError(
                f"nothing was saved: process 0 did not commit {self.folder.locate(MANIFEST)}; read its error"
            )

    def _await(self, process: int, deadline: float) -> None:
        pause = 0.002
        while self.folder.is_file(_marker(self._tokens[process])):
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"process {process} did not finish saving to {self.folder.path} within {self._timeout:g} s of "
                    "this one; if it is alive but slow, raise `timeout`"
                )
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05 if self.folder.is_local else 1.0)

    def _is_committed(self) -> bool:
        name = json.dumps(f"autopar-{self._tokens[0]}-0.safetensors").encode()  # every process writes a first file
        return self.folder.is_file(MANIFEST) and name in self.folder.read(MANIFEST, MANIFEST_LIMIT)

    def _discard(self, tokens: Sequence[str]) -> None:
        matches = [match for name in self.folder.names() if (match := _OURS.fullmatch(name)) and match[1] in tokens]
        _remove_quietly(self.folder, [match[0] for match in matches if match[0] != _marker(self.token)])


def first_wrong_size(folder: Folder, listed: Manifest) -> str | None:
    """What is wrong with the first data file that is missing or not of its size, if there is one."""
    for name, file in listed.files.items():
        try:
            if (size := folder.size(name)) != file.size:
                return f"{folder.locate(name)} has {size:,} bytes instead of {file.size:,}"
        except CheckpointError as error:
            return str(error)
    return None


def remove_checkpoint(folder: Folder) -> None:
    """Removes what saves wrote, and then the folder if nothing else is in it."""
    if folder.is_file(MANIFEST):
        if not _manifest_is_ours(folder):
            return
        # First and durably, so that a crash leaves no manifest without its files.
        folder.remove(MANIFEST)
        folder.sync()
    for name in folder.names():
        if _OURS.fullmatch(name):
            folder.remove(name)
    folder.remove_if_empty()


def _manifest_is_ours(folder: Folder) -> bool:
    """A damaged one counts, or nothing could be saved over it."""
    head = bytearray(min(folder.size(MANIFEST), 64))
    folder.read_into(MANIFEST, 0, head)
    if b'"format":"autopar"' in head:
        return True
    if not any(_OURS.fullmatch(name) and name.endswith(".safetensors") for name in folder.names()):
        return False
    try:
        document = json.loads(folder.read(MANIFEST, MANIFEST_LIMIT))
    except (ValueError, RecursionError):
        return True
    return isinstance(document, dict) and document.keys() >= {"chunk_bytes", "leaves"}


def _assemble(leaves: Mapping[str, LeafInfo], shares: Sequence[Written], info: Any) -> Manifest:
    found: dict[str, list[Block]] = {path: [] for path in leaves}
    for share in shares:
        for path, block in share.blocks:
            found[path].append(block)
    files = {name: file for share in shares for name, file in share.files.items()}
    return Manifest(leaves=leaves, blocks={path: tuple(sorted(found[path])) for path in found}, files=files, info=info)


def _marker(token: str) -> str:
    return f"autopar-{token}.pending"


def _remove_quietly(folder: Folder, names: Iterable[str]) -> None:
    for name in names:
        with suppress(CheckpointError):
            folder.remove(name)
