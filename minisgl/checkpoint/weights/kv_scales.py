"""Reads the scales that a checkpoint has calibrated for an FP8 KV cache."""

import torch
from torch import Tensor

from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.core import StartupError
from minisgl.layers.weight_format import FLOAT_TYPES

# The keys' scale and the values', within an attention layer.
_SPELLINGS = (
    ("k_scale", "v_scale"),  # compressed-tensors
    ("k_proj.k_scale", "v_proj.v_scale"),  # ModelOpt
    ("k_proj.output_scale", "v_proj.output_scale"),  # early compressed-tensors
    ("kv_scale", "kv_scale"),  # AutoFP8
)


def read_kv_scales(layer: str, kv_heads: int, files: WeightFiles) -> Tensor | None:
    """Return the scales of a layer's keys and values, float32 [2, kv_heads], or None if it needs none."""
    for spelling in _SPELLINGS:
        names = [f"{layer}.{name}" for name in spelling]
        if any(map(files.dtype_of, names)):
            scales = torch.stack([_read(name, kv_heads, files) for name in names])
            return None if scales.eq(1).all() else scales
    return None


def _read(name: str, kv_heads: int, files: WeightFiles) -> Tensor:
    stored = files.stored_name(name)
    if not (dtype := files.dtype_of(name)):
        raise StartupError(f"the checkpoint in {files.folder} lacks the tensor {stored}")
    scales = files.read(name, ())
    if dtype not in FLOAT_TYPES or scales.numel() not in (1, kv_heads):
        raise StartupError(
            f"{stored} is {dtype} {list(scales.shape)}, but an FP8 KV cache takes one float, "
            f"or one for each of the {kv_heads} KV heads"
        )
    scales = scales.float().flatten()
    if not (scales.isfinite() & (scales > 0)).all():
        raise StartupError(f"{stored} holds {scales.tolist()}, but a KV scale must be positive and finite")
    return scales.expand(kv_heads)
