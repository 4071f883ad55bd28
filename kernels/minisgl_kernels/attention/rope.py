"""Rotary position embedding (RoPE), fused with QK norm and the write to the KV cache."""

import torch
from torch import Tensor

from minisgl_kernels.elementwise.norm import rms_norm
from minisgl_kernels.gemm.quantised import saturate


def rope_table(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    """Return the cosine and sine of each position's angles, times `scale`: [tokens, 2, rotary size / 2]."""
    angles = positions[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1) * scale


def mean_squares(qkv: Tensor, q_width: int, k_width: int, scale: float) -> Tensor:
    """Return the mean square of each token's queries and of its keys, times `scale`: [tokens, 2], float32.

    For models whose QK norm spans all heads. `qkv` is [tokens, q_width + 2 x k_width].
    """
    q, k = qkv[:, : q_width + k_width].float().square().split([q_width, k_width], dim=1)
    return torch.stack([q.mean(1), k.mean(1)], dim=1) * scale


def rotate_and_cache(
    qkv: Tensor,
    cos_sin: Tensor,
    keys: Tensor,
    values: Tensor,
    kv_indices: Tensor,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    means: Tensor | None = None,
    adjacent: bool = False,
    scales: Tensor | None = None,
) -> Tensor:
    """Apply QK norm and RoPE, write K and V to the cache, and return Q, [tokens, heads, head_dim].

    `qkv` is the QKV projection's output, [tokens, (heads + 2 x kv_heads) x head_dim], and may be a slice
    of wider rows. The caches are [pages, page_size, kv_heads, head_dim]. `kv_indices`, [tokens], says where
    each token's KV goes.

    QK norm runs if its weights are given: per head, or over all heads if `means` (from `mean_squares`) is
    given. RoPE rotates as many of a head's leading dimensions as `cos_sin` covers. It pairs their two halves
    (NeoX style), or with `adjacent` neighbouring dimensions (GPT-J style).

    `scales`, float32 [2, kv_heads], divide the keys and the values before they are cached. The queries are
    multiplied by the keys' scale, so that the scores stay the same; the caller scales attention's output.
    """
    kv_heads, head_dim = keys.shape[2:]
    heads = qkv.view(len(qkv), -1, head_dim)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if q_norm is not None and k_norm is not None:
        if means is None:
            q, k = rms_norm(q, q_norm, eps), rms_norm(k, k_norm, eps)
        else:
            q_scale, k_scale = (means + eps).rsqrt()[:, :, None].chunk(2, dim=1)
            q, k = q * q_scale * q_norm.view(-1, head_dim), k * k_scale * k_norm.view(-1, head_dim)
    both, half = torch.cat([q, k], dim=1).float(), cos_sin.shape[2]
    first, second = (
        (both[..., : 2 * half : 2], both[..., 1 : 2 * half : 2])
        if adjacent
        else (both[..., :half], both[..., half : 2 * half])
    )
    cos, sin = cos_sin.chunk(2, dim=1)
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    if scales is not None:
        both[:, :-kv_heads] *= scales[0].repeat_interleave(q.shape[1] // kv_heads)[:, None]
        both[:, -kv_heads:] /= scales[0, :, None]
        v = v / scales[1, :, None]
    keys.view(-1, kv_heads, head_dim)[kv_indices] = saturate(both[:, -kv_heads:], keys.dtype)
    values.view(-1, kv_heads, head_dim)[kv_indices] = saturate(v, values.dtype)
    return both[:, :-kv_heads].to(qkv.dtype).contiguous()
