import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.early_start_triton import wait_for_inputs

_HEADS_PER_PROGRAM = 8


@triton.jit
def _rope_table(
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    scale: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    pairs = tl.arange(0, BLOCK)
    angles = tl.load(positions + token).to(tl.float32) * tl.load(frequencies + pairs, pairs < HALF)
    tl.store(out + token * 2 * HALF + pairs, tl.cos(angles) * scale, pairs < HALF)
    tl.store(out + token * 2 * HALF + HALF + pairs, tl.sin(angles) * scale, pairs < HALF)


def rope_table(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    half = len(frequencies)
    out = frequencies.new_empty(len(positions), 2, half)
    block = triton.next_power_of_2(half)
    _rope_table[(len(positions),)](positions, frequencies, out, scale, half, block, num_warps=2)
    return out


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cells: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    queries: tl.tensor,
    eps: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """A program takes some of one token's heads, which may be of queries, keys and values alike."""
    ALL_HEADS: tl.constexpr = Q_HEADS + 2 * KV_HEADS
    token = (tl.program_id(0) // tl.cdiv(ALL_HEADS, BLOCK_HEADS)).to(tl.int64)
    head_block = tl.program_id(0) % tl.cdiv(ALL_HEADS, BLOCK_HEADS)
    head = (head_block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (head < ALL_HEADS) & (pair < HALF)
    is_query, is_value = head < Q_HEADS, head >= Q_HEADS + KV_HEADS

    cell = tl.load(cells + token).to(tl.int64)
    cos = tl.load(cos_sin + token * 2 * HALF + pair, pair < HALF)
    sin = tl.load(cos_sin + token * 2 * HALF + HALF + pair, pair < HALF)
    source = qkv + (token * ALL_HEADS + head) * 2 * HALF + pair
    wait_for_inputs()
    raw_first = tl.load(source, inside, other=0.0)
    raw_second = tl.load(source + HALF, inside, other=0.0)
    first, second = raw_first.to(tl.float32), raw_second.to(tl.float32)
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)
        first *= scale * _norm_weight(q_norm, k_norm, is_query, pair, HALF)
        second *= scale * _norm_weight(q_norm + HALF, k_norm + HALF, is_query, pair, HALF)
    first, second = first * cos - second * sin, second * cos + first * sin

    target = queries + (token * Q_HEADS + head) * 2 * HALF + pair
    _store_halves(target, first, second, inside & is_query, HALF)
    target = keys + (cell * KV_HEADS + head - Q_HEADS) * 2 * HALF + pair
    _store_halves(target, first, second, inside & ~is_query & ~is_value, HALF)
    target = values + (cell * KV_HEADS + head - Q_HEADS - KV_HEADS) * 2 * HALF + pair
    _store_halves(target, raw_first, raw_second, inside & is_value, HALF)


@triton.jit
def _norm_weight(
    q_norm: tl.tensor, k_norm: tl.tensor, is_query: tl.tensor, pair: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    weight = tl.where(is_query, tl.load(q_norm + pair, pair < HALF), tl.load(k_norm + pair, pair < HALF))
    return weight.to(tl.float32)


@triton.jit
def _store_halves(
    target: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(target, first, mask)
    tl.store(target + HALF, second, mask)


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
    kv_heads, head_dim = keys.shape[2:]
    tokens, all_heads = qkv.shape[0], qkv.shape[1] // head_dim
    q_heads, half = all_heads - 2 * kv_heads, head_dim // 2
    queries = qkv.new_empty(tokens, q_heads, head_dim)
    _rotate_and_cache[(tokens * -(-all_heads // _HEADS_PER_PROGRAM),)](
        *(qkv, cos_sin, keys, values, cells, q_norm, k_norm, queries, eps),
        *(q_heads, kv_heads, half, _HEADS_PER_PROGRAM, 1 << (half - 1).bit_length()),
        num_warps=2,
        launch_pdl=card_of(qkv.device).starts_early,
    )
    return queries
