import inspect

import torch
from torch import Tensor

from minisgl_kernels.dispatch import with_triton_twin
from minisgl_kernels.norm import rms_norm

_rms_norm = inspect.unwrap(rms_norm)


@with_triton_twin
def rope_table(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    """[tokens, 2, head_dim / 2]: the cosine and the sine of each position's angles, times `scale`."""
    angles = positions[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1) * scale


@with_triton_twin
def rotate_and_cache(
    qkv: Tensor,
    cos_sin: Tensor,
    keys: Tensor,
    values: Tensor,
    cells: Tensor,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    """Everything between the QKV product and attention. Returns the queries, [tokens, heads, head_dim].

    Queries and keys are normalised by head where they have norm weights, then rotated. Keys and values
    go to the caches, [pages, page_size, kv_heads, head_dim], at `cells` (page x page_size + offset).
    """
    kv_heads, head_dim = keys.shape[2:]
    heads = qkv.view(len(qkv), -1, head_dim)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if q_norm is not None and k_norm is not None:
        q, k = _rms_norm(q, q_norm, eps), _rms_norm(k, k_norm, eps)
    first, second = torch.cat([q, k], dim=1).float().chunk(2, dim=-1)
    cos, sin = cos_sin.chunk(2, dim=1)
    halves = (first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)
    rotated = torch.cat(halves, dim=-1).to(qkv.dtype)
    keys.view(-1, kv_heads, head_dim)[cells] = rotated[:, -kv_heads:]
    values.view(-1, kv_heads, head_dim)[cells] = v
    return rotated[:, :-kv_heads].contiguous()
