"""ProcessMesh and DistSpec against the answers of PaddlePaddle. Each deliberate difference has its reason."""

import json
import math
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

from autopar.errors import SpecError
from autopar.mesh.dist_spec import DistSpec
from autopar.mesh.process_mesh import ProcessMesh, axis_index

VECTORS = Path(__file__).parent.parent / "data" / "paddle" / "vectors"


def cases(name, uneven=False):
    """Paddle drops the remainder of an uneven split, so by default those answers are left out."""
    every = map(json.loads, (VECTORS / f"{name}.jsonl").read_text().splitlines())
    chosen = [case for case in every if case.get("uneven", False) == uneven]
    assert chosen
    return chosen


def mesh_of(case):
    shape = case.get("mesh_shape") or case["shape"]
    return ProcessMesh(np.reshape(case.get("ids", range(math.prod(shape))), shape), case.get("names"))


def spec_in(case):
    return DistSpec(mesh_of(case), case["dims_mapping"], case.get("partial", ()))


def blocks(case):
    spec = spec_in(case)
    return [spec.block(case["shape"], rank) for rank in spec.mesh.process_ids]


def or_none(function, *args):
    try:
        return function(*args)
    except SpecError:
        return None


def repeats_an_axis(entries):
    used = [entry for entry in entries if entry not in (None, -1)]
    return any(used.count(entry) > 1 for entry in used)


def test_verify_dims_mapping():
    for case in cases("verify_dims_mapping"):
        assert (or_none(spec_in, case) is not None) == case["out"], case


def test_verify_shard_spec():
    for case in cases("verify_shard_spec"):
        # Paddle's -1 is a size not yet known, which it does not check. JAX shapes are concrete; 0 too always divides.
        shape = [max(size, 0) for size in case["shape"]]
        spec = or_none(DistSpec.from_shard_spec, mesh_of(case), case["spec"])
        accepted = spec is not None and or_none(spec.local_shape, shape) is not None
        if repeats_an_axis(case["spec"]):
            # Paddle lets an axis of size 1 be named twice. JAX does not, and the spec would break once the axis grew.
            assert not accepted, case
        elif any(isinstance(entry, list) for entry in case["spec"]):
            # Paddle refuses a list of axes on a dimension. Here, as in JAX, a list of one is that one.
            bare = [entry[0] if isinstance(entry, list) else entry for entry in case["spec"]]
            assert spec == or_none(DistSpec.from_shard_spec, mesh_of(case), bare), case
        else:
            assert accepted == case["out"], case


def test_convert_to_dims_mapping():
    for case in cases("convert_to_dims_mapping"):
        spec = or_none(DistSpec.from_shard_spec, mesh_of(case), case["spec"])
        # Paddle converts first and checks later; a DistSpec is never invalid.
        if "error" in case or repeats_an_axis(case["spec"]):
            assert spec is None, case
        else:
            assert list(spec.dims_mapping) == case["out"], case


def test_convert_to_shard_spec():
    for case in cases("convert_to_shard_spec"):
        # Paddle keeps axes of size 1 in this direction alone. We drop them in both, so equal layouts compare equal.
        sizes = dict(zip(case["names"], case["mesh_shape"], strict=True))
        assert spec_in(case).shard_spec == [None if sizes.get(name) == 1 else name for name in case["out"]], case


def merge(mappings):
    mesh = ProcessMesh.from_shape(dict.fromkeys("abcd", 2))
    merged = reduce(lambda a, b: a and a.compatible(b), [DistSpec(mesh, mapping) for mapping in mappings])
    return merged and list(merged.dims_mapping)


def test_compatible_dimension():
    for case in cases("compute_compatible_dim_mapping"):
        if case["in"]:
            assert merge([[axis] for axis in case["in"]]) == (None if case["out"] is None else [case["out"]]), case


def test_compatible_dims_mapping():
    for case in cases("compute_compatible_dims_mapping"):
        if "error" in case:
            with pytest.raises(SpecError):
                merge(case["in"])
        elif case["in"]:
            # Paddle's merged list can use one axis twice. No array can lie like that, so it is a conflict.
            assert merge(case["in"]) == (None if repeats_an_axis(case["out"] or []) else case["out"]), case


def test_compatible_mesh():
    for case in cases("compute_compatible_process_mesh"):
        meshes = [mesh_of(mesh) for mesh in case["in"] if mesh]
        if meshes:
            merged = reduce(lambda a, b: a and a.compatible(b), [DistSpec(mesh, [-1]) for mesh in meshes])
            # Paddle ignores names. Here they are part of a mesh, since a PartitionSpec refers to them.
            agree = case["out"] and len({mesh.dim_names for mesh in meshes}) == 1
            assert (merged and merged.mesh) == (mesh_of(case["out"]) if agree else None), case


def test_comm_group():
    for case in cases("get_comm_group"):
        mesh, axis = mesh_of(case), case["axis"]
        group = or_none(mesh.comm_group, case["rank"], axis)
        if "error" in case:
            assert group is None, case
            continue
        # Paddle sorts by id. We keep mesh order, the order in which a gather joins the blocks.
        assert sorted(group) == case["out"], case
        assert [mesh.coordinate(rank)[axis] for rank in group] == list(range(mesh.shape[axis])), case


def test_coordinates():
    for case in cases("get_idx_in_axis"):
        coordinate = or_none(mesh_of(case).coordinate, case["rank"])
        assert (coordinate and coordinate[case["axis"]]) == case.get("out"), case
    for case in cases("linear_idx2coordinate"):
        assert or_none(mesh_of(case).coordinate, case["index"]) == (tuple(case["out"]) if "out" in case else None), case
    for case in cases("coordinate2linear_idx"):
        lone = or_none(mesh_of(case).__getitem__, tuple(case["coordinate"]))
        # Paddle refuses a negative coordinate. As an index into a mesh it counts from the end, as in NumPy.
        if min(case["coordinate"], default=0) >= 0:
            assert (lone and lone.process_ids[0]) == case.get("out"), case


def test_split():
    for case in cases("split_mesh"):
        expected = [mesh_of(mesh) for mesh in case["out"]] if "out" in case else None
        assert or_none(mesh_of(case["mesh"]).split, case["dim"]) == expected, case


def test_sub_meshes():
    for case in cases("process_mesh_methods"):
        mesh, args, out = mesh_of(case["mesh"]), case["args"], case["out"]
        match case["method"], args:
            case "getitem", _:
                assert mesh[tuple(slice(*a) if isinstance(a, list) else a for a in args)] == mesh_of(out), case
            case "get_dim_size", [name]:
                assert mesh.shape[axis_index(mesh, name)] == out, case
            case "get_submesh_with_dim", [name]:
                assert list(mesh.comm_group(case["rank"], name)) == out["ids"], case
            case "get_mesh_with_dim", [name]:
                assert [rank for part in mesh.split(name) for rank in part.process_ids] == out["ids"], case
            case "get_mesh_with_dim", [name, position]:
                assert mesh[(slice(None),) * axis_index(mesh, name) + (position,)] == mesh_of(out), case
            case _:
                pytest.fail(f"unknown method in {case}")


def test_blocks():
    for case in cases("compute_partition_index"):
        assert [[[s.start, s.stop] for s in block] for block in blocks(case)] == case["out"], case
    for case in cases("compute_complete_shape"):
        assert list(spec_in(case).local_shape(case["out"])) == case["local_shape"], case
    for case in cases("get_split_indices"):
        cuts = [sorted({s.start for s in slices} - {0}) for slices in zip(*blocks(case), strict=True)]
        assert cuts == case["out"], case
    for case in cases("get_sliced_param_index"):
        starts = [tuple(s.start for s in block) for block in blocks(case)]
        assert [sorted(set(starts)).index(start) for start in starts] == case["out"], case


def test_uneven_blocks_are_refused():
    for case in cases("compute_partition_index", uneven=True):
        with pytest.raises(SpecError, match="does not divide"):
            blocks(case)


def test_offsets():
    for case in cases("local_shape_and_offset"):
        pairs = zip(case["shape"], case["dims_mapping"], strict=True)
        if any(axis != -1 and size % case["mesh_shape"][axis] for size, axis in pairs):
            # Paddle's checkpoints give the last block what is left. JAX has no uneven arrays.
            with pytest.raises(SpecError, match="does not divide"):
                blocks(case)
        else:
            assert [[[s.start for s in b], [s.stop - s.start for s in b]] for b in blocks(case)] == case["out"], case


def test_placements():
    for case in cases("to_placements"):
        spec = or_none(spec_in, case)
        if "error" in case:
            assert spec is None, case
            continue
        placed = {axis: f"S{dim}" for dim, axis in enumerate(spec.dims_mapping)} | dict.fromkeys(spec.partial, "P")
        # On an axis of size 1, split, pending and replicated are the same thing.
        expected = [kind if size > 1 else "R" for kind, size in zip(case["out"], case["mesh_shape"], strict=True)]
        assert [placed.get(axis, "R") for axis in range(spec.mesh.ndim)] == expected, case
