"""Rotary position embedding (RoPE), fused with QK norm and the write to the KV cache."""

import torch
from torch import Tensor

from minisgl_kernels.elementwise.norm import rms_norm
from minisgl_kernels.gemm.quantised import saturate


def rope_table(
    positions: Tensor,
    frequencies: Tensor,
    scale: float,
    offsets: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    """Return the cosine and sine of each position's angles, times `scale`: [tokens, 2, rotary size / 2].

    For M-RoPE, `offsets` is [at least tokens, 3] and `axes` is [rotary size / 2], both int32. Frequency f of
    token t then takes the position `positions[t] + offsets[t, axes[f]]`.
    """
    shifts = 0 if offsets is None else offsets[: len(positions), axes]
    angles = (positions[:, None] + shifts) * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1) * scale


def mean_squares(qkv: Tensor, q_width: int, k_width: int, scale: float) -> Tensor:
    """Return the mean square of each token's queries and of its keys, times `scale`: [tokens, 2], float32.

    For models whose QK norm spans all heads. `qkv` is [tokens, q_width + 2 x k_width].
    """
    q, k = qkv[:, : q_width + k_width].float().square().split([q_width, k_width], dim=1)
    return torch.stack([q.mean(1), k.mean(1)], dim=1) * scale


def rotate_and_cache(
    qkv: Tensor,
    cos_sin: Tensor | None,
    keys: Tensor,
    values: Tensor,
    kv_indices: Tensor,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    means: Tensor | None = None,
    adjacent: bool = False,
    scales: Tensor | None = None,
    kv_projections: int = 2,
    value_norm: bool = False,
    query_scaling: tuple[Tensor, float, int] | None = None,
) -> Tensor:
    """Apply QK norm and RoPE, write K and V to the cache, and return Q, [tokens, heads, head_dim].

    `qkv` is the QKV projection's output, [tokens, (heads + kv_projections x kv_heads) x head_dim], and may be
    a slice of wider rows. With one KV projection, the values are the keys before their norm and RoPE. With
    none, nothing is cached. The caches are [pages, page_size, kv_heads, head_dim]. `kv_indices`, [tokens],
    says where each token's KV goes.

    QK norm runs if its weights are given: per head, or over all heads if `means` (from `mean_squares`) is
    given. `value_norm` is per head, and has no weights. RoPE rotates as many of a head's leading dimensions
    as `cos_sin` covers. It pairs their two halves (NeoX style), or with `adjacent` neighbouring dimensions
    (GPT-J style).

    `query_scaling` is (positions, beta, length), and multiplies Q by 1 + beta x ln(1 + position // length).

    `scales`, float32 [2, kv_heads], divide the keys and the values before they are cached. The queries are
    multiplied by the keys' scale, so that the scores stay the same; the caller scales attention's output.
    """
    kv_heads, head_dim = keys.shape[2:]
    heads = qkv.view(len(qkv), -1, head_dim)
    q_heads = heads.shape[1] - kv_projections * kv_heads
    q, k, v = heads[:, :q_heads], heads[:, q_heads : q_heads + kv_heads], heads[:, -kv_heads:]
    if means is not None and q_norm is not None and k_norm is not None:
        q_scale, k_scale = (means + eps).rsqrt()[:, :, None].chunk(2, dim=1)
        q, k = q * q_scale * q_norm.view(-1, head_dim), k * k_scale * k_norm.view(-1, head_dim)
    elif q_norm is not None:
        q, k = rms_norm(q, q_norm, eps), k if k_norm is None else rms_norm(k, k_norm, eps)
    both = torch.cat([q, k], dim=1).float()
    if cos_sin is not None:
        _rotate(both, cos_sin, adjacent)
    q, k = both[:, :q_heads], both[:, q_heads:]
    if query_scaling:
        positions, beta, length = query_scaling
        q *= 1 + beta * (positions // length).log1p()[:, None, None]
    if scales is not None:
        q *= scales[0].repeat_interleave(q_heads // kv_heads)[:, None]
    if kv_projections:
        if value_norm:
            v = v * (v.float().square().mean(2, keepdim=True) + eps).rsqrt()
        if scales is not None:
            k, v = k / scales[0, :, None], v / scales[1, :, None]
        keys.view(-1, kv_heads, head_dim)[kv_indices] = saturate(k, keys.dtype)
        values.view(-1, kv_heads, head_dim)[kv_indices] = saturate(v, values.dtype)
    return q.to(qkv.dtype).contiguous()


def _rotate(heads: Tensor, cos_sin: Tensor, adjacent: bool) -> None:
    half = cos_sin.shape[2]
    first, second = (
        (heads[..., : 2 * half : 2], heads[..., 1 : 2 * half : 2])
        if adjacent
        else (heads[..., :half], heads[..., half : 2 * half])
    )
    cos, sin = cos_sin.chunk(2, dim=1)
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
