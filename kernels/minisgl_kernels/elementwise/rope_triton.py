import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.pdl_triton import wait_for_inputs


@triton.jit
def _rope_table(
    positions: tl.tensor,
    frequencies: tl.tensor,
    offsets: tl.tensor,
    axes: tl.tensor,
    out: tl.tensor,
    scale: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    pairs = tl.arange(0, BLOCK)
    position = tl.load(positions + token)
    if offsets is not None:
        position = position + tl.load(offsets + 3 * token + tl.load(axes + pairs, pairs < HALF, other=0))
    angles = position.to(tl.float32) * tl.load(frequencies + pairs, pairs < HALF)
    tl.store(out + token * 2 * HALF + pairs, tl.cos(angles) * scale, pairs < HALF)
    tl.store(out + token * 2 * HALF + HALF + pairs, tl.sin(angles) * scale, pairs < HALF)


def rope_table(
    positions: Tensor,
    frequencies: Tensor,
    scale: float,
    offsets: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    half = len(frequencies)
    out = frequencies.new_empty(len(positions), 2, half)
    block = triton.next_power_of_2(half)
    _rope_table[(len(positions),)](
        positions, frequencies, offsets, axes, out, scale, half, block, num_warps=2
    )
    return out


@triton.jit
def _mean_squares(
    qkv: tl.tensor,
    means: tl.tensor,
    scale: tl.constexpr,
    WIDTH: tl.constexpr,
    Q_WIDTH: tl.constexpr,
    K_WIDTH: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(Q_WIDTH + K_WIDTH))
    row = tl.load(qkv + token * WIDTH + columns, columns < Q_WIDTH + K_WIDTH, other=0.0).to(tl.float32)
    tl.store(means + 2 * token, tl.sum(tl.where(columns < Q_WIDTH, row * row, 0.0)) * (scale / Q_WIDTH))
    tl.store(means + 2 * token + 1, tl.sum(tl.where(columns < Q_WIDTH, 0.0, row * row)) * (scale / K_WIDTH))


def mean_squares(qkv: Tensor, q_width: int, k_width: int, scale: float) -> Tensor:
    means = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
    _mean_squares[(len(qkv),)](qkv, means, scale, qkv.stride(0), q_width, k_width, num_warps=8)
    return means


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kv_indices: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    means: tl.tensor,
    scales: tl.tensor,
    queries: tl.tensor,
    positions: tl.tensor,
    beta: tl.constexpr,
    LENGTH: tl.constexpr,
    eps: tl.constexpr,
    ADJACENT: tl.constexpr,
    KV_PROJECTIONS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATING_PAIRS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """Each program handles a block of one token's heads, which may mix query, key and value heads."""
    ALL_HEADS: tl.constexpr = Q_HEADS + 2 * KV_HEADS if KV_PROJECTIONS else Q_HEADS
    token = (tl.program_id(0) // tl.cdiv(ALL_HEADS, BLOCK_HEADS)).to(tl.int64)
    head_block = tl.program_id(0) % tl.cdiv(ALL_HEADS, BLOCK_HEADS)
    head = (head_block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    pair = tl.arange(0, BLOCK_PAIRS)[None, :]
    inside = (head < ALL_HEADS) & (pair < DIM // 2)
    is_query, is_value = head < Q_HEADS, head >= Q_HEADS + KV_HEADS
    is_key = ~is_query & ~is_value
    if ADJACENT:
        dims = 2 * pair, 2 * pair + 1
    elif ROTATING_PAIRS == DIM // 2:
        dims = pair, pair + DIM // 2
    else:  # partial RoPE: the other dimensions are paired too, and rotated by an angle of 0
        stays = (pair >= ROTATING_PAIRS).to(tl.int32)
        dims = pair + stays * ROTATING_PAIRS, pair + ROTATING_PAIRS + stays * (DIM // 2 - ROTATING_PAIRS)

    kv_index = tl.load(kv_indices + token).to(tl.int64)
    if cos_sin is not None:
        cos = tl.load(cos_sin + 2 * token * ROTATING_PAIRS + pair, pair < ROTATING_PAIRS, other=1.0)
        sin = tl.load(cos_sin + (2 * token + 1) * ROTATING_PAIRS + pair, pair < ROTATING_PAIRS, other=0.0)
    if positions is not None:
        growth = beta * tl.log(1 + (tl.load(positions + token) // LENGTH).to(tl.float32))
    source = qkv + token * ROW_STRIDE + head * DIM
    if KV_PROJECTIONS == 1:
        source -= tl.where(is_value, KV_HEADS * DIM, 0)
    wait_for_inputs()
    raw_first = tl.load(source + dims[0], inside, other=0.0).to(tl.float32)
    raw_second = tl.load(source + dims[1], inside, other=0.0).to(tl.float32)
    first, second = raw_first, raw_second
    if q_norm is not None:
        if means is None:
            mean = tl.sum(first * first + second * second, 1, keep_dims=True) / DIM
        else:
            mean = tl.load(means + 2 * token + tl.where(is_query, 0, 1))
            q_norm += tl.minimum(head, Q_HEADS - 1) * DIM
            k_norm += tl.where(is_key, head - Q_HEADS, 0) * DIM
        first *= tl.rsqrt(mean + eps) * _norm_weight(q_norm, k_norm, is_query, dims[0], pair < DIM // 2)
        second *= tl.rsqrt(mean + eps) * _norm_weight(q_norm, k_norm, is_query, dims[1], pair < DIM // 2)
    if VALUE_NORM:
        inverse = tl.rsqrt(tl.sum(raw_first * raw_first + raw_second * raw_second, 1) / DIM + eps)[:, None]
        raw_first, raw_second = raw_first * inverse, raw_second * inverse
    if cos_sin is not None:
        first, second = first * cos - second * sin, second * cos + first * sin
    if positions is not None:
        sharpening = tl.where(is_query, 1 + growth, 1.0)
        first, second = first * sharpening, second * sharpening
    if scales is not None:
        place = tl.where(is_query, head // (Q_HEADS // KV_HEADS), head - Q_HEADS)
        scale = tl.load(scales + place, head < ALL_HEADS, other=1.0)
        factor = tl.where(is_query, scale, 1 / scale)
        first, second = first * factor, second * factor
        raw_first, raw_second = raw_first * factor, raw_second * factor

    _store_pairs(queries + (token * Q_HEADS + head) * DIM, dims, first, second, inside & is_query)
    if KV_PROJECTIONS:
        target = keys + (kv_index * KV_HEADS + head - Q_HEADS) * DIM
        _store_pairs(target, dims, first, second, inside & is_key)
        target = values + (kv_index * KV_HEADS + head - Q_HEADS - KV_HEADS) * DIM
        _store_pairs(target, dims, raw_first, raw_second, inside & is_value)


@triton.jit
def _norm_weight(
    q_norm: tl.tensor, k_norm: tl.tensor, is_query: tl.tensor, dims: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    return tl.where(is_query, tl.load(q_norm + dims, inside), tl.load(k_norm + dims, inside)).to(tl.float32)


@triton.jit
def _store_pairs(
    target: tl.tensor, dims: tl.tuple, first: tl.tensor, second: tl.tensor, mask: tl.tensor
) -> None:
    """Store both elements of each pair. The GPU's conversion to FP8 saturates, so no clamp is needed."""
    tl.store(target + dims[0], first, mask)
    tl.store(target + dims[1], second, mask)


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
    kv_heads, head_dim = keys.shape[2:]
    tokens, q_heads = qkv.shape[0], qkv.shape[1] // head_dim - kv_projections * kv_heads
    all_heads = q_heads + 2 * kv_heads if kv_projections else q_heads
    block_heads = 8 if head_dim <= 256 else 2
    rotating_pairs = head_dim // 2 if cos_sin is None else cos_sin.shape[2]
    queries = qkv.new_empty(tokens, q_heads, head_dim)
    _rotate_and_cache[(tokens * cdiv(all_heads, block_heads),)](
        *(qkv, cos_sin, keys, values, kv_indices, q_norm, k_norm if kv_projections else q_norm, means),
        *(scales, queries, *(query_scaling or (None, None, None)), eps, adjacent, kv_projections, value_norm),
        *(qkv.stride(0), q_heads, kv_heads, head_dim, rotating_pairs),
        *(block_heads, 1 << (head_dim // 2 - 1).bit_length()),
        num_warps=2,
        launch_pdl=card_of(qkv.device).supports_pdl,
    )
    return queries
