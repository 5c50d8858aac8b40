"""Writes Paddle's per-rank format. The pickles are put together by hand, so that a block is streamed into them."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from autopar.checkpoint import exporting
from autopar.checkpoint.exporting import DEFAULT_MEMORY_LIMIT
from autopar.checkpoint.paddle_per_rank import MODEL_FILE, SPEC_FILE
from autopar.checkpoint.pieces import box_shape
from autopar.checkpoint.progress import progress
from autopar.checkpoint.source import Source
from autopar.checkpoint.storage import PathLike, open_folder
from autopar.errors import CheckpointError, listing
from autopar.mesh.dist_spec import DistSpec, layout_of
from autopar.mesh.layout import Shape
from autopar.mesh.process_mesh import ProcessMesh, is_int

_INFO_KEYS = ("epoch", "batch", "batch_size")
_DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
)


def export_paddle(
    path: PathLike,
    source: Any,
    *,
    info: Mapping[str, int] | None = None,
    separator: str = ".",
    memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
) -> None:
    """Writes the files of every rank, for Paddle's `load_distributed_checkpoint`. Call it in one process.

    Each leaf keeps its spec, and one that has none is replicated. Paddle allows one mesh axis on a dimension, so a leaf
    with several is cut into the same blocks on a mesh of its own, in which those axes are one.

    Args:
        path: A folder that holds no checkpoint yet; local, or a URL that fsspec can open.
        source: A tree of arrays, or the path of a checkpoint in any format that `load` reads.
        info: Integers for "epoch", "batch" and "batch_size", which is all that Paddle allows. By default, those of
            them that are in the checkpoint's `info`.
        separator: Joins the keys of a leaf's path into its name.
        memory_limit: For the data in passing.

    Raises:
        CheckpointError: A leaf has a dtype that Paddle lacks.
    """
    budget = exporting.size_option("memory_limit", memory_limit)
    if info is not None and (not isinstance(info, Mapping) or len(paddle_info(info)) < len(info)):
        raise CheckpointError(f"Paddle's info holds only integers for {list(_INFO_KEYS)}, not {info!r:.200}")
    with exporting.opened(source) as opened:
        specs = {name: leaf.spec for name, leaf in opened.leaves.items()}
        write_paddle(path, opened, specs, paddle_info(opened.info if info is None else info), budget, separator)


def paddle_info(info: Any) -> dict[str, int]:
    """The part of `info` that Paddle can hold."""
    return {key: int(info[key]) for key in _INFO_KEYS if isinstance(info, Mapping) and is_int(info.get(key))}


def write_paddle(
    path: PathLike,
    source: Source,
    given: Mapping[str, DistSpec | None],
    info: Mapping[str, int],
    budget: int,
    separator: str = ".",
) -> None:
    names = exporting.flat_names(source, separator)
    meshes = {spec.mesh for spec in given.values() if spec is not None}
    world_size = 1 + max((max(mesh.process_ids) for mesh in meshes), default=0)
    everywhere = meshes.pop() if len(meshes) == 1 else ProcessMesh(list(range(world_size)))
    specs = {
        name: _with_single_axes(given[name] or DistSpec(everywhere, [-1] * len(leaf.shape)))
        for name, leaf in source.leaves.items()
    }
    _check_dtypes(source)
    folder = open_folder(path)
    exporting.refuse_occupied(folder)

    def model_file(rank: int, held: list[str], advance: Callable[[int], None]) -> Iterator[Any]:
        yield pickle.PROTO + b"\x04" + pickle.EMPTY_DICT + _plain("model") + pickle.EMPTY_DICT
        for name in held:
            box = specs[name].block(source.leaves[name].shape, rank)
            yield _plain(names[name]) + _array_opening(source.leaves[name].dtype, box_shape(box))
            yield from exporting.stream(source, name, box, budget, advance)
            yield pickle.TUPLE + pickle.BUILD + pickle.SETITEM
        yield pickle.SETITEM
        for key, value in {"world_size": world_size, "addition_info": dict(info)}.items():
            yield _plain(key) + _plain(value) + pickle.SETITEM
        yield pickle.STOP

    def spec_file(held: list[str]) -> Iterator[bytes]:
        model = {names[name]: _attributes(specs[name]) for name in held}
        yield pickle.dumps({"model": model, "world_size": world_size}, protocol=4)

    total = sum(
        math.prod(specs[name].local_shape(leaf.shape)) * leaf.dtype.itemsize * specs[name].mesh.size
        for name, leaf in source.leaves.items()
    )
    with progress("Exporting", total) as advance:
        files: dict[str, Iterable[Any]] = {}
        for rank in range(world_size):
            held = [name for name, spec in specs.items() if rank in spec.mesh]
            files[MODEL_FILE.format(rank)] = model_file(rank, held, advance)
            files[SPEC_FILE.format(rank)] = spec_file(held)
        exporting.publish(folder, files)


def _with_single_axes(spec: DistSpec) -> DistSpec:
    """The same blocks, with one mesh axis for each split dimension and one for the copies."""
    layout, mesh = layout_of(spec), spec.mesh
    if all(len(axes) < 2 for axes in layout.dims):
        return spec
    unused = tuple(axis for axis in range(mesh.ndim) if axis not in layout.split_axes)
    groups = [axes for axes in (unused, *layout.dims) if axes]
    sizes = [math.prod(mesh.shape[axis] for axis in axes) for axes in groups]
    names = ["*".join(mesh.dim_names[axis] for axis in axes) for axes in groups]
    # Ascending, since Paddle's merge swaps the blocks of ranks that are out of order.
    merged = ProcessMesh(np.reshape(sorted(mesh.process_ids), sizes), names)
    return DistSpec(merged, [groups.index(axes) if axes else -1 for axes in layout.dims])


def _check_dtypes(source: Source) -> None:
    problems = []
    for path, leaf in source.leaves.items():
        if leaf.dtype.name not in _DTYPES:
            why = "which Paddle takes for bfloat16" if leaf.dtype == np.uint16 else "which Paddle's format lacks"
            problems.append(f"{path!r} is {leaf.dtype}, {why}: cast or drop it")
    if problems:
        raise CheckpointError(listing("Paddle cannot express these leaves", problems))


def _attributes(spec: DistSpec) -> dict[str, list[Any]]:
    # Paddle insists on this order.
    return {
        "process_shape": list(spec.mesh.shape),
        "process_group": list(spec.mesh.process_ids),
        "dims_mapping": list(spec.dims_mapping),
        "dim_names": list(spec.mesh.dim_names),
    }


def _plain(value: object) -> bytes:
    """The opcodes that push plain data. Protocol 2 has no frames and numbers its memo itself, so they fit anywhere."""
    return pickle.dumps(value, protocol=2)[2:-1]


def _array_opening(dtype: np.dtype, shape: Shape) -> bytes:
    """NumPy's pickle of an array, up to its bytes. The module has its older name, which NumPy 1 and 2 both know."""
    stored = np.dtype(np.uint16) if dtype.name == "bfloat16" else dtype
    order, code = stored.str[0], stored.str[1:]
    return b"".join(
        [
            b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n",
            *(_plain((0,)), pickle.SHORT_BINBYTES, b"\x01b", pickle.TUPLE3, pickle.REDUCE),
            *(pickle.MARK, _plain(1), _plain(shape)),
            *(b"cnumpy\ndtype\n", _plain((code, False, True)), pickle.REDUCE),
            *(_plain((3, order, None, None, None, -1, -1, 0)), pickle.BUILD),
            *(pickle.NEWFALSE, pickle.BINBYTES8, (math.prod(shape) * dtype.itemsize).to_bytes(8, "little")),
        ]
    )
