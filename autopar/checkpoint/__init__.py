"""Saving any pytree from any mesh, and loading it onto any other."""

from autopar.checkpoint.blocks import merge
from autopar.checkpoint.blocks import slice_array as slice
from autopar.checkpoint.fused import fuse_gate_up, fuse_qkv, split_gate_up, split_qkv
from autopar.checkpoint.fusing import Fused
from autopar.checkpoint.hugging_face_export import export_safetensors
from autopar.checkpoint.inspection import inspect, verify
from autopar.checkpoint.loading import load
from autopar.checkpoint.manager import Manager
from autopar.checkpoint.paddle_export import export_paddle
from autopar.checkpoint.saving import save

__all__ = [
    "Fused",
    "Manager",
    "export_paddle",
    "export_safetensors",
    "fuse_gate_up",
    "fuse_qkv",
    "inspect",
    "load",
    "merge",
    "save",
    "slice",
    "split_gate_up",
    "split_qkv",
    "verify",
]
