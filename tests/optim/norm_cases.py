"""Meshes, a reference and ways to run that the tests of norms and clipping share."""

import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

SPECS = {"both": P("a", "b"), "rows": P("a"), "columns": P(None, "b"), "fused": P(("b", "a")), "whole": P()}


def mesh_of(shape=(2, 4), kind=AxisType.Auto, start=0):
    devices = np.reshape(jax.devices()[start : start + math.prod(shape)], shape)
    return Mesh(devices, ("a", "b"), axis_types=(kind, kind))


def placed(tree, specs, mesh):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def mixed_tree():
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal((8, 8), np.float32) for name in SPECS}


def true_norm(tree):
    return math.hypot(*(x for leaf in jax.tree.leaves(tree) for x in np.abs(np.asarray(leaf, np.complex128)).flat))


def bits(tree):
    return [(np.asarray(leaf).dtype, np.asarray(leaf).tobytes()) for leaf in jax.tree.leaves(tree)]


def usual_collectives(lowered):
    """The kind and result type of each collective outside the conditional, whose branches are not in the entry."""
    entry = lowered.compile().as_text().split("\nENTRY ")[1].split("\n}")[0]
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    return [(kind, shape) for shape, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", entry)]
