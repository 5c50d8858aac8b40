"""A folder of files, on a local disk or behind an fsspec URL. Whatever fails is a CheckpointError naming the file."""

from __future__ import annotations

import ctypes
import errno
import functools
import glob
import os
import posixpath
import re
import stat
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

from autopar.errors import AutoparError, CheckpointError

PathLike: TypeAlias = str | os.PathLike[str]

_URL = re.compile(r"[a-zA-Z][\w+.-]+(://|::)")
_URL_AS_PATH = re.compile(r"[a-zA-Z][\w+.-]+:/(?!/)")  # what pathlib makes of a URL
_BUFFER_BYTES = 256 << 10  # gathers small blocks; larger ones are written from their own memory
_WRITEBACK_BYTES = 8 << 20


class Folder(ABC):
    """Files by name. Every method is thread-safe, and no file stays open between calls."""

    is_local: bool

    def __init__(self, path: str) -> None:
        self.path = path

    def locate(self, name: str) -> str:
        """The full path or URL of a file or subfolder."""
        return f"{self.path.removesuffix('/')}/{name}"

    def child(self, name: str) -> Folder:
        return open_folder(self.locate(name))

    def read(self, name: str, limit: int) -> bytes:
        """A whole file, which is refused if it has more than `limit` bytes."""
        size = self.size(name)
        if size > limit:
            raise CheckpointError(f"{self.locate(name)} has {size:,} bytes, where at most {limit:,} make sense")
        data = bytearray(size)
        self.read_into(name, 0, data)
        return bytes(data)

    @abstractmethod
    def read_into(self, name: str, offset: int, buffer: Any) -> None:
        """Fills all of a flat, writable buffer of bytes from `offset` on."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def is_file(self, name: str) -> bool: ...

    @abstractmethod
    def names(self) -> list[str]:
        """The files and subfolders, sorted; none if the folder does not exist."""

    @abstractmethod
    def create(self) -> None:
        """Makes the folder and its parents, where they are missing."""

    @abstractmethod
    def write(self, name: str, pieces: Iterable[Any]) -> None:
        """Streams flat buffers of bytes into a file. Its contents are durable on return; for its name, `sync`."""

    @abstractmethod
    def rename(self, name: str, new_name: str) -> None:
        """Locally atomic, and durable with all the names made before it."""

    @abstractmethod
    def replace(self, name: str, data: bytes, temporary: str | None = None) -> None:
        """Writes a file so that a reader sees the old contents or the new, and never a mixture."""

    @abstractmethod
    def sync(self) -> None:
        """Makes the folder's list of names durable."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Removes a file, if it is there."""

    @abstractmethod
    def remove_if_empty(self) -> None: ...

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other saves out, where the file system has locks. A lock dies with its process."""
        yield

    @contextmanager
    def _trying(self, verb: str, name: str = "") -> Iterator[None]:
        try:
            yield
        except AutoparError:
            raise
        except Exception as error:
            # Each fsspec backend has errors of its own.
            if self.is_local and not isinstance(error, OSError):
                raise
            reason = "it is missing" if isinstance(error, FileNotFoundError) else getattr(error, "strerror", None)
            where = self.locate(name) if name else self.path
            raise CheckpointError(f"cannot {verb} {where}: {reason or repr(error)}") from error

    def _truncated(self, name: str, end: int) -> CheckpointError:
        return CheckpointError(f"{self.locate(name)} is truncated: it ends before byte {end:,}")


def open_folder(path: PathLike) -> Folder:
    """The folder at a path or URL, which need not exist."""
    text = _text(path)
    return _Remote(text) if _URL.match(text) else _Local(os.path.abspath(os.path.expanduser(text)))


def open_parent(path: PathLike) -> tuple[Folder, str]:
    """The folder that holds a file, and the file's name."""
    text = _text(path)
    if not _URL.match(text):
        parent, name = os.path.split(os.path.abspath(os.path.expanduser(text)))
        return _Local(parent), name
    parent, slash, name = text.removesuffix("/").rpartition("/")
    return _Remote(parent + slash), name


def _text(path: PathLike) -> str:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise CheckpointError(f"a checkpoint's place is a path or a URL, not {path!r:.80}")
    if _URL_AS_PATH.match(text):
        raise CheckpointError(
            f"{text} would be a local folder; give a URL as a string, since pathlib drops a slash of its '://'"
        )
    return text.removeprefix("file://")


def _start_writeback(descriptor: int) -> None:
    """Sets the disk to work while the rest is being copied, where it would idle until `fsync`. Only a hint."""
    if sys.platform == "linux" and (call := _sync_file_range()):
        call(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), 2)  # all of the file; SYNC_FILE_RANGE_WRITE


@functools.cache
def _sync_file_range() -> Any:
    return getattr(ctypes.CDLL(None), "sync_file_range", None)


class _Local(Folder):
    is_local = True

    def read_into(self, name: str, offset: int, buffer: Any) -> None:
        view = memoryview(buffer)
        end = offset + view.nbytes
        with self._trying("read", name), open(self.locate(name), "rb", buffering=0) as file:
            file.seek(offset)
            while view.nbytes:
                if not (count := file.readinto(view)):
                    raise self._truncated(name, end)
                view = view[count:]

    def size(self, name: str) -> int:
        with self._trying("read", name):
            status = os.stat(self.locate(name))
        if not stat.S_ISREG(status.st_mode):  # a pipe would block for ever
            raise CheckpointError(f"cannot read {self.locate(name)}: it is not a plain file")
        return status.st_size

    def is_file(self, name: str) -> bool:
        return os.path.isfile(self.locate(name))

    def names(self) -> list[str]:
        with self._trying("list"), suppress(FileNotFoundError, NotADirectoryError):
            return sorted(os.listdir(self.path))
        return []

    def create(self) -> None:
        if os.path.isdir(self.path):
            return
        parent = _Local(os.path.dirname(self.path))
        parent.create()
        with self._trying("make the folder"):
            os.makedirs(self.path, exist_ok=True)
        parent.sync()

    def write(self, name: str, pieces: Iterable[Any]) -> None:
        with self._trying("write", name), open(self.locate(name), "wb", _BUFFER_BYTES) as file:
            waiting = 0
            for piece in pieces:
                waiting += file.write(piece)
                if waiting >= _WRITEBACK_BYTES:
                    _start_writeback(file.fileno())
                    waiting = 0
            file.flush()
            os.fsync(file.fileno())

    def rename(self, name: str, new_name: str) -> None:
        self.sync()
        with self._trying("write", new_name):
            os.replace(self.locate(name), self.locate(new_name))
        self.sync()

    def replace(self, name: str, data: bytes, temporary: str | None = None) -> None:
        temporary = temporary or f".{name}.{os.urandom(8).hex()}.tmp"
        try:
            self.write(temporary, [data])
            self.rename(temporary, name)
        except BaseException:
            with suppress(CheckpointError):
                self.remove(temporary)
            raise

    def sync(self) -> None:
        if os.name != "posix":
            return
        with self._trying("flush"):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network mounts cannot flush folders
                    raise
            finally:
                os.close(descriptor)

    def remove(self, name: str) -> None:
        with self._trying("remove", name), suppress(FileNotFoundError):
            os.remove(self.locate(name))

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        if os.name != "posix":
            yield
            return
        import fcntl

        with self._trying("open"):
            descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckpointError(f"another save is writing to {self.path}; give each job its own folder") from None
            except OSError:
                pass  # many network mounts have no locks
            yield
        finally:
            with suppress(OSError):  # closing is not enough, if a forked child shares the descriptor
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


class _Remote(Folder):
    is_local = False

    def __init__(self, path: str) -> None:
        import fsspec  # type: ignore[import-untyped]

        super().__init__(path)
        with self._trying("open"):
            self._fs, self._root = fsspec.core.url_to_fs(path)

    def _key(self, name: str) -> str:
        return posixpath.join(self._root, name)

    def read_into(self, name: str, offset: int, buffer: Any) -> None:
        view = memoryview(buffer)
        if not view.nbytes:
            return
        with self._trying("read", name):
            data = self._fs.cat_file(self._key(name), start=offset, end=offset + view.nbytes)
        if len(data) != view.nbytes:
            raise self._truncated(name, offset + view.nbytes)
        view[:] = data

    def size(self, name: str) -> int:
        with self._trying("read", name):
            self._fs.invalidate_cache(self._root)
            return int(self._fs.size(self._key(name)))

    def is_file(self, name: str) -> bool:
        with self._trying("read", name):
            self._fs.invalidate_cache(self._root)
            return bool(self._fs.isfile(self._key(name)))

    def names(self) -> list[str]:
        with self._trying("list"), suppress(FileNotFoundError, NotADirectoryError):
            self._fs.invalidate_cache(self._root)  # other processes write here too
            entries = {entry.rstrip("/") for entry in self._fs.ls(self._root, detail=False)}
            return sorted(posixpath.basename(entry) for entry in entries - {self._root.rstrip("/")})
        return []

    def create(self) -> None:
        with self._trying("make the folder"):
            self._fs.makedirs(self._root, exist_ok=True)

    def write(self, name: str, pieces: Iterable[Any]) -> None:
        with self._trying("write", name), self._fs.open(self._key(name), "wb") as file:
            for piece in pieces:
                file.write(memoryview(piece))

    def rename(self, name: str, new_name: str) -> None:
        old, new = self._key(name), self._key(new_name)
        with self._trying("write", new_name):
            if glob.has_magic(old):  # mv would take "run[1]" for a pattern
                self._fs.cp_file(old, new)
                self._fs.rm_file(old)
            else:
                self._fs.mv(old, new)

    def replace(self, name: str, data: bytes, temporary: str | None = None) -> None:
        # An object store shows an object whole or not at all, and has no rename.
        with self._trying("write", name):
            self._fs.pipe_file(self._key(name), data)

    def sync(self) -> None:
        """An object is durable once it is closed."""

    def remove(self, name: str) -> None:
        with self._trying("remove", name), suppress(FileNotFoundError):
            self._fs.rm_file(self._key(name))

    def remove_if_empty(self) -> None:
        # Only where folders exist: on an object store, rmdir is for buckets.
        with suppress(Exception):
            if not self.names() and "/" in self._root:
                self._fs.rmdir(self._root)
