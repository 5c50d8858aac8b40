"""Writes whole tensors as Hugging Face lays them out: one safetensors file, or shards with an index."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from autopar.checkpoint import exporting
from autopar.checkpoint.exporting import DEFAULT_MEMORY_LIMIT
from autopar.checkpoint.hugging_face import SUFFIX, USUAL_FILE, USUAL_INDEX
from autopar.checkpoint.pieces import whole_box
from autopar.checkpoint.progress import progress
from autopar.checkpoint.source import Source, leaf_bytes
from autopar.checkpoint.storage import PathLike, open_folder, open_parent
from autopar.checkpoint.tensor_files import TENSOR_CODES, build_header
from autopar.errors import CheckpointError, listing


def export_safetensors(
    path: PathLike,
    source: Any,
    *,
    info: Any = None,
    separator: str = ".",
    max_shard_size: int | str | None = None,
    memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
) -> None:
    """Writes merged tensors for Hugging Face's libraries, without ever holding one whole. Call it in one process.

    Args:
        path: A file whose name ends in ".safetensors", or else a folder; local, or a URL that fsspec can open.
        source: A tree of arrays, or the path of a checkpoint in any format that `load` reads.
        info: The header's metadata, by default the checkpoint's `info`. Values that are not strings become JSON.
        separator: Joins the keys of a leaf's path into its name.
        max_shard_size: Such as "5GB". A folder then gets shards and an index, if one file would be larger.
        memory_limit: For the data in passing.

    Raises:
        CheckpointError: A leaf cannot be expressed, or `path` holds a checkpoint other than a single file.
    """
    budget = exporting.size_option("memory_limit", memory_limit)
    shard_size = None if max_shard_size is None else exporting.size_option("max_shard_size", max_shard_size)
    folder, file_name = open_parent(path)
    is_file = file_name.endswith(SUFFIX)
    if is_file and shard_size is not None:
        raise CheckpointError(f"shards need a folder, but {file_name} names a file; give a folder, or no shard size")
    with exporting.opened(source) as opened:
        names = exporting.flat_names(opened, separator)
        _check_leaves(opened, names)
        metadata = _metadata(opened.info if info is None else info)
        groups = _groups(opened, shard_size)
        if not is_file:
            folder, file_name = open_folder(path), USUAL_FILE
            exporting.refuse_occupied(folder, replaceable=USUAL_FILE if len(groups) == 1 else None)
        count, total = len(groups), sum(map(leaf_bytes, opened.leaves.values()))
        file_names = [file_name] if count == 1 else [f"model-{n + 1:05}-of-{count:05}{SUFFIX}" for n in range(count)]
        shards = dict(zip(file_names, groups, strict=True))
        with progress("Exporting", total) as advance:
            files: dict[str, Iterable[Any]] = {
                shard: _contents(opened, {leaf: names[leaf] for leaf in group}, metadata, budget, advance)
                for shard, group in shards.items()
            }
            if count > 1:
                weight_map = {names[leaf]: shard for shard, group in shards.items() for leaf in group}
                index = {"metadata": {"total_size": total}, "weight_map": weight_map}
                files[USUAL_INDEX] = [json.dumps(index, indent=2).encode()]
            exporting.publish(folder, files)


def _check_leaves(source: Source, names: Mapping[str, str]) -> None:
    problems = [f"{path!r} is {leaf.dtype}" for path, leaf in source.leaves.items() if leaf.dtype not in TENSOR_CODES]
    problems += [f"{path!r} would have the header's own name" for path in names if names[path] == "__metadata__"]
    if problems:
        raise CheckpointError(listing("safetensors cannot hold these leaves; cast, rename or drop them", problems))


def _metadata(info: Any) -> dict[str, str]:
    entries = info if isinstance(info, Mapping) else {} if info is None else {"info": info}
    try:
        texts = {str(key): value if isinstance(value, str) else json.dumps(value) for key, value in entries.items()}
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"info must be JSON: {error}") from None
    # Transformers refuses a file whose metadata names no framework.
    return {"format": "pt"} | texts


def _groups(source: Source, shard_size: int | None) -> list[list[str]]:
    """The leaves of each file, in order. A leaf is never cut, so one that is too large has a file to itself."""
    groups: list[list[str]] = [[]]
    filled = 0
    for path, leaf in source.leaves.items():
        if shard_size is not None and groups[-1] and filled + leaf_bytes(leaf) > shard_size:
            groups.append([])
            filled = 0
        groups[-1].append(path)
        filled += leaf_bytes(leaf)
    return groups


def _contents(
    source: Source, names: Mapping[str, str], metadata: Mapping[str, str], budget: int, advance: Callable[[int], None]
) -> Iterator[Any]:
    leaves = source.leaves
    paths = sorted(names, key=lambda path: -leaves[path].dtype.itemsize)  # widest first keeps every tensor aligned
    yield build_header([(names[path], leaves[path].dtype, leaves[path].shape) for path in paths], metadata)[0]
    for path in paths:
        yield from exporting.stream(source, path, whole_box(leaves[path].shape), budget, advance)
