"""A checkpoint that a release wrote must open for ever. Never write the stored one again; add one per version."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from autopar import DistSpec, ProcessMesh, checkpoint

VERSION_1 = Path(__file__).parents[1] / "data" / "checkpoints" / "version-1"
MESH = ProcessMesh([[3, 1], [0, 2]], ["dp", "mp"])
INFO = {"epoch": 3, "note": "größe"}


def contents():
    def placed(array, *spec):
        return jax.device_put(array, NamedSharding(MESH.to_jax(), P(*spec)))

    return {
        "w": placed(np.arange(16, dtype=np.float32).reshape(4, 4), "mp", "dp"),
        "a/b%é": [placed(np.arange(8).astype(jnp.bfloat16), ("mp", "dp")), np.arange(3).astype(jnp.float8_e4m3fn)],
        "key": jax.random.wrap_key_data(np.array([1, 2], np.uint32), impl="threefry2x32"),
        "empty": np.zeros((0, 2), np.int8),
        "numbers": (True, 7, 0.5, 1 + 2j),
    }


def test_version_1_opens():
    expected = contents()
    loaded = checkpoint.load(VERSION_1, expected)
    assert jax.tree.all(jax.tree.map(lambda a, b: type(a) is type(b) and bool(np.all(a == b)), loaded, expected))
    assert checkpoint.load(VERSION_1)["a%2Fb%25é/0"].tolist() == list(range(8))
    found = checkpoint.inspect(VERSION_1)
    assert (found.info, found.leaves["w"].spec) == (INFO, DistSpec(MESH, ["mp", "dp"]))
