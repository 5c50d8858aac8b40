"""Reads what Paddle's `save_state_dict` writes: `{id}.metadata`, which says where each block goes, and the blocks."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from autopar.checkpoint.paths import escape
from autopar.checkpoint.pieces import Piece, PieceSource, StoredFile, box_shape, checked_shape, is_plain_name
from autopar.checkpoint.safe_pickle import Record, read_pickle, tensor_in
from autopar.checkpoint.source import Box, LeafInfo, Source
from autopar.checkpoint.storage import Folder
from autopar.checkpoint.tensor_files import DTYPES
from autopar.errors import CheckpointError

METADATA_FILE = re.compile(r"([0-9]+)\.metadata")

_Block = tuple[dict[str, Any], Any]  # the fields of a LocalTensorIndex, and the name of its file


def open_distcp(folder: Folder, name: str) -> Source:
    @cache
    def open_data(data_name: str) -> tuple[StoredFile, Any]:
        data_file = StoredFile(folder, data_name)
        return data_file, read_pickle(data_file)

    file = StoredFile(folder, name)
    match read_pickle(file):
        case Record("Metadata", {"state_dict_metadata": dict(tensors), "storage_metadata": dict(storage)} as fields):
            nesting = fields.get("flat_mapping") or {}
        case _:
            raise CheckpointError(f"{file.name} is not the Metadata of a Paddle checkpoint")
    blocks: dict[str, list[_Block]] = {}
    for index, data_name in storage.items():
        match index:
            case Record("LocalTensorIndex", {"tensor_key": str(key)} as fields) if key in tensors:
                blocks.setdefault(key, []).append((fields, data_name))
            case _:
                raise CheckpointError(f"{file.name} stores a block of a tensor that it does not describe")
    leaves: dict[str, LeafInfo] = {}
    pieces = {}
    for key, descriptions in tensors.items():
        what = f"{file.name}: {key!r}"
        if key not in blocks:
            raise CheckpointError(f"{what} is stored in no file")
        if (path := _path(key, nesting, what)) in leaves:
            raise CheckpointError(f"{what} has the same nested keys as another tensor")
        leaves[path] = leaf = _describe(descriptions, what)
        pieces[path] = [piece for block in blocks[key] for piece in _pieces(block, leaf, open_data, what)]
    try:
        return PieceSource("paddle-distcp", leaves, pieces, None)
    except CheckpointError as error:
        raise CheckpointError(f"{file.name}: {error}") from None


def _path(key: str, nesting: Any, what: str) -> str:
    keys = nesting.get(key, (key,)) if isinstance(nesting, dict) else None
    if not isinstance(keys, list | tuple) or not keys or not all(isinstance(part, str | int) for part in keys):
        raise CheckpointError(f"{what} has a malformed flat_mapping")
    return "/".join(escape(str(part)) for part in keys)


def _describe(descriptions: Any, what: str) -> LeafInfo:
    found = set()
    for description in descriptions if isinstance(descriptions, list) else ():
        match description:
            case Record("LocalTensorMetadata", {"dtype": str(dtype), "global_shape": shape}) if dtype in DTYPES:
                found.add((dtype, checked_shape(shape, what)))
            case _:
                raise CheckpointError(f"{what} has a block without a known dtype and a global_shape")
    if len(found) != 1:
        raise CheckpointError(f"{what} needs one dtype and shape, but has {sorted(found)}")
    dtype, shape = found.pop()
    # Paddle's older name for bfloat16 is uint16.
    return LeafInfo(shape=shape, dtype=DTYPES["bfloat16" if dtype == "uint16" else dtype])


def _pieces(
    block: _Block, leaf: LeafInfo, open_data: Callable[[str], tuple[StoredFile, Any]], what: str
) -> Iterator[Piece]:
    fields, name = block
    if not is_plain_name(name):
        raise CheckpointError(f"{what} is said to be in {reprlib.repr(name)}, which is not a file of its folder")
    file, tensors = open_data(name)
    array = tensor_in(file, tensors, fields["tensor_key"])
    corner = checked_shape(fields.get("global_offset"), what)
    shape = array.shape if fields.get("local_shape") is None else checked_shape(fields["local_shape"], what)
    if not len(corner) == len(shape) == len(leaf.shape):
        raise CheckpointError(f"{what} has the shape {leaf.shape}, but a block of shape {shape} at {corner}")
    box = tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))
    match bool(fields.get("is_flattened")), fields.get("flattened_range"):
        case False, _:
            stored, boxes, fortran_order = shape, [box], array.fortran_order
        case True, (int(start), int(stop)) if 0 <= start <= stop <= math.prod(shape):
            stored, boxes, fortran_order = (stop - start,), list(_boxes_of_range(box, start, stop)), False
        case _:
            raise CheckpointError(f"{what} has a flattened_range that is not within its block of shape {shape}")
    if (array.shape, array.dtype) != (stored, leaf.dtype):
        raise CheckpointError(
            f"{what} should have a block of {leaf.dtype}{list(stored)} in {file.name}, which has "
            f"{array.dtype}{list(array.shape)}; the two files may be from different saves"
        )
    offset = array.offset
    for part in boxes:
        yield Piece(file, offset, part, fortran_order)
        offset += math.prod(box_shape(part)) * leaf.dtype.itemsize


def _boxes_of_range(box: Box, start: int, stop: int) -> Iterator[Box]:
    """Elements `start` to `stop` of a flattened box, in order: the end of a row, whole rows, and the start of one."""
    row = math.prod(box_shape(box[1:]))
    while start < stop:
        if not box:
            yield ()
            return
        index, inside = divmod(start, row)
        first = box[0].start + index
        if inside == 0 and (rows := (stop - start) // row):
            yield (slice(first, first + rows), *box[1:])
            start += rows * row
        else:
            count = min(row - inside, stop - start)
            yield from ((slice(first, first + 1), *rest) for rest in _boxes_of_range(box[1:], inside, inside + count))
            start += count
