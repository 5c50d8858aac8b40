"""Reads safetensors files as Hugging Face lays them out: one file, or shards with an index."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Sequence
from typing import Any

from autopar.checkpoint.paths import escape
from autopar.checkpoint.pieces import Piece, PieceSource, StoredFile, checked_shape, is_plain_name, whole_box
from autopar.checkpoint.source import LeafInfo, Source, leaf_bytes
from autopar.checkpoint.storage import Folder
from autopar.checkpoint.tensor_files import TENSOR_DTYPES
from autopar.errors import CheckpointError, listing

SUFFIX, INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
USUAL_FILE, USUAL_INDEX = f"model{SUFFIX}", f"model{INDEX_SUFFIX}"

_LONGEST_HEADER = 100_000_000  # as in the stock library

_Tensors = dict[str, tuple[LeafInfo, Piece]]


def open_file(folder: Folder, name: str) -> Source:
    return _source(*_read_header(StoredFile(folder, name)))


def open_index(folder: Folder, name: str) -> Source:
    where = folder.locate(name)
    index = _json_object(folder.read(name, _LONGEST_HEADER), where)
    shard_of = index.get("weight_map")
    if not isinstance(shard_of, dict):
        raise CheckpointError(f"{where} has no weight_map from tensor names to files")
    for shard in shard_of.values():
        if not is_plain_name(shard):
            raise CheckpointError(f"{where} names the shard {reprlib.repr(shard)}, which is not a file of its folder")
    tensors: _Tensors = {}
    info: dict[str, str] = {}
    problems = []
    for shard in sorted(set(shard_of.values())):
        held, metadata = _read_header(StoredFile(folder, shard))
        problems += [f"{shard} holds {key!r}, which is not listed for it" for key in held if shard_of.get(key) != shard]
        tensors |= held
        info |= metadata
    problems += [f"{shard} lacks {key!r}" for key, shard in shard_of.items() if key not in tensors]
    if problems:
        raise CheckpointError(listing(f"{where} does not match its shards", problems))
    return _source(tensors, info)


def _source(tensors: _Tensors, metadata: dict[str, str]) -> Source:
    leaves = {escape(key): leaf for key, (leaf, _) in tensors.items()}
    pieces = {escape(key): [piece] for key, (_, piece) in tensors.items()}
    return PieceSource("safetensors", leaves, pieces, metadata or None)


def _read_header(file: StoredFile) -> tuple[_Tensors, dict[str, str]]:
    length = int.from_bytes(file.read(0, 8), "little")
    if length > min(file.size - 8, _LONGEST_HEADER):
        raise CheckpointError(
            f"{file.name} has {file.size:,} bytes but claims a header of {length:,}; it is truncated, or is not a "
            "safetensors file (a Git LFS pointer, perhaps)"
        )
    entries = _json_object(file.read(8, length), f"the header of {file.name}")
    metadata = entries.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise CheckpointError(f"the __metadata__ of {file.name} is not a map of strings")
    tensors = {key: _read_entry(file, 8 + length, key, entry) for key, entry in entries.items()}
    end = 8 + length
    for start, size, key in sorted((piece.offset, leaf_bytes(leaf), key) for key, (leaf, piece) in tensors.items()):
        if start != end:
            fault = "overlaps the tensor before it" if start < end else "comes after a gap"
            raise CheckpointError(f"{file.name}: {key!r} {fault}")
        end += size
    if end != file.size:
        fault = "is truncated" if end > file.size else "is too long"
        raise CheckpointError(f"{file.name} {fault}: it has {file.size:,} bytes, and its header describes {end:,}")
    return tensors, metadata


def _read_entry(file: StoredFile, base: int, key: str, entry: Any) -> tuple[LeafInfo, Piece]:
    what = f"{file.name}: {key!r}"
    match entry:
        case {"dtype": str(code), "shape": shape, "data_offsets": [int(start), int(stop)]}:
            if code not in TENSOR_DTYPES:
                raise CheckpointError(f"{what} has the dtype {reprlib.repr(code)}; known are {list(TENSOR_DTYPES)}")
            leaf = LeafInfo(shape=checked_shape(shape, what), dtype=TENSOR_DTYPES[code])
            if stop - start != leaf_bytes(leaf):
                raise CheckpointError(
                    f"{what} needs {leaf_bytes(leaf):,} bytes, but is given those from {start} to {stop}"
                )
            return leaf, Piece(file, base + start, whole_box(leaf.shape))
    raise CheckpointError(f"{what} lacks a dtype, a shape or a pair of data_offsets")


def _json_object(data: bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(data.decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{what} is not a JSON object")
    return value


def _without_repeats(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return value
