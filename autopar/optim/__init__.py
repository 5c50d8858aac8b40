"""Optax transformations and helpers for hybrid-parallel training."""

from autopar.optim.accumulation import accumulate_gradients
from autopar.optim.clipping import clip_by_global_norm
from autopar.optim.gradient_sync import sync_gradients
from autopar.optim.norms import global_norm
from autopar.optim.periodic_averaging import local_sgd
from autopar.optim.slices import gather_parameters, slice_parameters
from autopar.optim.varying import per_rank

__all__ = [
    "accumulate_gradients",
    "clip_by_global_norm",
    "gather_parameters",
    "global_norm",
    "local_sgd",
    "per_rank",
    "slice_parameters",
    "sync_gradients",
]
