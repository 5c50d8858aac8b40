"""An array whose rows lie on several meshes is stored as that one array."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file

from autopar import CheckpointError, checkpoint
from autopar.mesh.stripes import Stripes

WHOLE = np.random.default_rng(0).normal(size=(12, 4, 6)).astype(np.float32)
SPECS = [P(), P("x"), P(None, "x"), P(None, None, "x")]


@st.composite
def stripes(draw):
    cuts = sorted(draw(st.sets(st.sampled_from([2, 4, 6, 10]), min_size=1, max_size=3)))
    meshes = [Mesh(np.array(jax.devices()[2 * i : 2 * i + 2]), ("x",)) for i in range(4)]
    pairs = zip(np.split(WHOLE, cuts), meshes, strict=False)
    return Stripes([jax.device_put(rows, NamedSharding(mesh, draw(st.sampled_from(SPECS)))) for rows, mesh in pairs], 0)


@settings(max_examples=15)
@given(stripes(), stripes(), st.booleans())
def test_stripes_load_whole_or_as_other_stripes(tmp_path_factory, saved, target, background):
    path = tmp_path_factory.mktemp("stripes") / "saved"
    checkpoint.save(path, {"w": saved}, background=background).wait()
    np.testing.assert_array_equal(checkpoint.load(path)["w"], WHOLE)
    loaded = checkpoint.load(path, {"w": target})["w"]
    np.testing.assert_array_equal(loaded, WHOLE)
    assert [piece.sharding for piece in loaded.pieces] == [piece.sharding for piece in target.pieces]


def test_a_target_of_other_rows_is_refused(tmp_path):
    checkpoint.save(tmp_path / "saved", {"w": WHOLE})
    with pytest.raises(CheckpointError, match=r"w has shape \(12, 4, 6\) in the checkpoint, but \(8, 4, 6\)"):
        checkpoint.load(tmp_path / "saved", {"w": Stripes([WHOLE[:4], WHOLE[:4]], 0)})


def test_stripes_are_exported_whole(tmp_path):
    pieces = [jax.device_put(rows, device) for rows, device in zip(np.split(WHOLE, [5]), jax.devices(), strict=False)]
    checkpoint.export_safetensors(tmp_path / "model", {"w": Stripes(pieces, 0)})
    np.testing.assert_array_equal(load_file(tmp_path / "model" / "model.safetensors")["w"], WHOLE)
