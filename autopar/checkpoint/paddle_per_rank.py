"""Reads what Paddle's `save_distributed_checkpoint` writes: per rank, a file of blocks and a file of their specs."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from autopar.checkpoint.paths import escape
from autopar.checkpoint.pieces import Piece, PieceSource, StoredFile, checked_shape
from autopar.checkpoint.safe_pickle import StoredArray, read_pickle, tensor_in
from autopar.checkpoint.source import LeafInfo, Source
from autopar.checkpoint.storage import Folder
from autopar.errors import CheckpointError, SpecError
from autopar.mesh.dist_spec import DistSpec
from autopar.mesh.process_mesh import ProcessMesh

MODEL_FILE, SPEC_FILE = "model_state_rank{}.pdmodel", "dist_attr_rank{}.pdattr"
RANK_FILE = re.compile(r"(?:model_state|dist_attr)_rank([0-9]{1,9})\.pd(?:model|attr)")

_Holder = tuple[StoredFile, StoredArray, DistSpec]


def open_per_rank(folder: Folder, names: Sequence[str]) -> Source:
    # A rank that is missing below the highest is a missing file; one above it shows in `world_size`.
    ranks = 1 + max(int(found[1]) for name in names if (found := RANK_FILE.fullmatch(name)))
    holders: dict[str, dict[int, _Holder]] = {}
    meshes: dict[object, ProcessMesh] = {}
    info = None
    for rank in range(ranks):
        model_file, spec_file = StoredFile(folder, MODEL_FILE.format(rank)), StoredFile(folder, SPEC_FILE.format(rank))
        state, specs = _read_rank(model_file, ranks), _read_rank(spec_file, ranks)["model"]
        if odd := sorted(state["model"].keys() ^ specs.keys()):
            raise CheckpointError(f"only one of {model_file.name} and {spec_file.name} lists {odd}")
        if rank == 0:
            info = _read_info(model_file, state)
        elif repr(_read_info(model_file, state)) != repr(info):
            raise CheckpointError(f"{model_file.name} has another addition_info than rank 0; it is from another save")
        for key, attributes in specs.items():
            spec = _read_spec(attributes, f"{spec_file.name}: {key!r}", meshes)
            holders.setdefault(key, {})[rank] = model_file, tensor_in(model_file, state["model"], key), spec
    leaves, pieces = {}, {}
    for key, by_rank in holders.items():
        leaves[escape(key)], pieces[escape(key)] = _assemble(folder, key, by_rank)
    return PieceSource("paddle-per-rank", leaves, pieces, info)


def _read_rank(file: StoredFile, ranks: int) -> dict[str, Any]:
    match state := read_pickle(file):
        case {"model": dict(model), "world_size": int(size)} if all(isinstance(key, str) for key in model):
            if size > ranks:
                raise CheckpointError(f"{file.name} is one of {size} ranks, but {MODEL_FILE.format(ranks)} is missing")
            if size < ranks:
                raise CheckpointError(
                    f"{file.name} is one of {size} ranks, but the folder has files of {ranks}; they are of two saves"
                )
            return state
    raise CheckpointError(f"{file.name} is not a dict with a model and a world_size")


def _read_info(file: StoredFile, state: dict[str, Any]) -> dict[str, Any] | None:
    info = state.get("addition_info") or {}
    is_flat = isinstance(info, dict) and all(isinstance(v, str | int | float | None) for v in (*info, *info.values()))
    if not is_flat:
        raise CheckpointError(f"the addition_info of {file.name} is not a dict of numbers and strings")
    return info or None


def _read_spec(attributes: Any, what: str, meshes: dict[object, ProcessMesh]) -> DistSpec:
    match attributes:
        case {"process_shape": sizes, "process_group": [*ranks], "dims_mapping": [*mapping]}:
            shape, names = checked_shape(sizes, what), attributes.get("dim_names") or []
        case _:
            raise CheckpointError(f"{what} lacks a process_shape, a process_group or a dims_mapping")
    if not all(type(number) is int and -1 <= number < 2**31 for number in (*ranks, *mapping)):
        raise CheckpointError(f"{what} has a process_group or dims_mapping that is not a list of small integers")
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise CheckpointError(f"{what} has dim_names that are not strings")
    if math.prod(shape) != len(ranks) or not ranks:
        raise CheckpointError(f"{what} has {len(ranks)} ranks for a mesh of shape {shape}")
    try:
        if (key := (shape, tuple(ranks), tuple(names))) not in meshes:
            meshes[key] = ProcessMesh(np.reshape(ranks, shape), names or None)
        return DistSpec(meshes[key], mapping)
    except SpecError as error:
        raise CheckpointError(f"{what} has a bad spec: {error}") from None


def _assemble(folder: Folder, key: str, by_rank: dict[int, _Holder]) -> tuple[LeafInfo, list[Piece]]:
    first_file, first, spec = next(iter(by_rank.values()))
    for rank, (file, array, other) in by_rank.items():
        where = folder.locate(SPEC_FILE.format(rank))
        if other != spec:
            raise CheckpointError(f"{where} gives {key!r} the spec {other}, and an earlier rank {spec}")
        if rank not in spec.mesh or len(array.shape) != spec.ndim:
            raise CheckpointError(f"{where}: rank {rank} cannot hold a {array.shape} block of {key!r} under {spec}")
        if (array.shape, array.dtype) != (first.shape, first.dtype):
            raise CheckpointError(
                f"blocks of {key!r} differ: {first.dtype}{list(first.shape)} in {first_file.name}, and "
                f"{array.dtype}{list(array.shape)} in {file.name}"
            )
    if absent := [rank for rank in spec.mesh.process_ids if rank not in by_rank]:
        raise CheckpointError(f"{folder.locate(MODEL_FILE.format(absent[0]))} lacks its block of {key!r}")
    ways = [spec.mesh.shape[axis] if isinstance(axis, int) and axis >= 0 else 1 for axis in spec.dims_mapping]
    shape = checked_shape([size * n for size, n in zip(first.shape, ways, strict=True)], f"{first_file.name}: {key!r}")
    pieces = [Piece(file, a.offset, spec.block(shape, rank), a.fortran_order) for rank, (file, a, _) in by_rank.items()]
    return LeafInfo(shape=shape, dtype=first.dtype, spec=spec), pieces
