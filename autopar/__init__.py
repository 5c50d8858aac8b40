"""Automatic SPMD planning for JAX: write a step for one device, and run it on a mesh."""

from autopar import checkpoint, optim
from autopar.cost.hardware import Hardware
from autopar.errors import AutoparError, CheckpointError, PlanError, SpecError
from autopar.graph.rules.custom import register_rule
from autopar.graph.spec_trees import Rules
from autopar.mesh.dist_spec import DistSpec
from autopar.mesh.process_mesh import ProcessMesh
from autopar.optim.reductions import all_reduce
from autopar.optim.replicas import broadcast_parameters
from autopar.planning.decorator import parallelize
from autopar.planning.entry import complete, plan
from autopar.planning.plans import Plan
from autopar.runtime.placement import shard_tensor
from autopar.runtime.processes import initialize
from autopar.runtime.resharding import reshard

__all__ = [
    "AutoparError",
    "CheckpointError",
    "DistSpec",
    "Hardware",
    "Plan",
    "PlanError",
    "ProcessMesh",
    "Rules",
    "SpecError",
    "all_reduce",
    "broadcast_parameters",
    "checkpoint",
    "complete",
    "initialize",
    "optim",
    "parallelize",
    "plan",
    "register_rule",
    "reshard",
    "shard_tensor",
]
