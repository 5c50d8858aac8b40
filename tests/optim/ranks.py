"""Runs a function as each rank of a mesh would, and reads which collectives it compiles to."""

import re
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from autopar.report.hlo_meter import measure_text

MODES = ["check_vma", "unchecked", "pmap"]


def mesh_of(**sizes):
    shape = tuple(sizes.values())
    return Mesh(np.array(jax.devices()[: np.prod(shape)]).reshape(shape), tuple(sizes))


def on_ranks(fn, mode="check_vma", **sizes):
    """Maps `fn` over a leading dimension for each axis, as pmap does. The mesh is dp=4 by default."""
    sizes = sizes or {"dp": 4}
    if mode == "pmap":
        return jax.pmap(fn, *sizes)

    def body(*args):
        result = fn(*jax.tree.map(lambda x: x.reshape(x.shape[len(sizes) :]), args))
        return jax.tree.map(lambda x: x[(None,) * len(sizes)], result)

    spec = P(*sizes)
    return jax.jit(
        jax.shard_map(body, mesh=mesh_of(**sizes), in_specs=spec, out_specs=spec, check_vma=mode == MODES[0])
    )


def partitioned_text(fn, *args):
    """The HLO just after the partitioner, before XLA:CPU merges all-reduces."""
    with tempfile.TemporaryDirectory() as folder:
        fn.lower(*args).compile(compiler_options={"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"})
        return max(Path(folder).glob("*after_spmd-partitioning*.txt")).read_text()


def collectives(text):
    return sorted((c.kind, c.shape, c.group_size) for c in measure_text(text).collectives)


def unconditional_collectives(text):
    """The meter does not enter an op that it does not know."""
    return collectives(re.sub(r" conditional\(", " hidden(", text))


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def f64(x):
    return np.asarray(x).astype(np.float64)
