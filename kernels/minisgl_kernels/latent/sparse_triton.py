import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.attention.softmax_triton import NO_SCORE, start_softmax
from minisgl_kernels.card import card_of
from minisgl_kernels.latent.sparse import LatentCache

_BLOCK_HEADS, _BLOCK_KEYS = 16, 32
_SPLITS = 8  # split-KV, used when there are too few tokens to fill the GPU


@triton.jit(do_not_specialize=("vectors",))
def _rotate_pairs(
    vectors: tl.tensor,
    cos_sin: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    pairs = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    at, inside = (
        vectors + token * TOKEN_STRIDE + heads * HEAD_STRIDE + (2 * pairs if ADJACENT else pairs),
        (heads < HEADS) & (pairs < HALF),
    )
    cos = tl.load(cos_sin + token * 2 * HALF + pairs, pairs < HALF)
    sin = tl.load(cos_sin + token * 2 * HALF + HALF + pairs, pairs < HALF)
    APART: tl.constexpr = 1 if ADJACENT else HALF
    first, second = tl.load(at, inside).to(tl.float32), tl.load(at + APART, inside).to(tl.float32)
    tl.debug_barrier()  # in a small tile several threads load the same element, and must do so before a store
    tl.store(at, first * cos - second * sin, inside)
    tl.store(at + APART, second * cos + first * sin, inside)


def rotate_pairs(vectors: Tensor, cos_sin: Tensor, adjacent: bool = True) -> None:
    tokens, heads, size = vectors.shape
    _rotate_pairs[(tokens,)](vectors, cos_sin, *vectors.stride()[:2], heads, size // 2, adjacent)


@triton.jit(do_not_specialize=("num_tokens",))
def _attend_to_chosen(
    queries: tl.tensor,
    rotary_queries: tl.tensor,
    latents: tl.tensor,
    rotary_keys: tl.tensor,
    norm_weight: tl.tensor,
    chosen: tl.tensor,
    positions: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    num_tokens: int,
    SCALE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    TOP: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Attend a block of one token's heads to one split of its keys. A latent is both key and value."""
    token, split = tl.program_id(0).to(tl.int64), tl.program_id(2)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    dims = tl.arange(0, max(16, triton.next_power_of_2(RANK)))[None, :]
    rotary_dims = tl.arange(0, max(16, triton.next_power_of_2(ROTARY)))[None, :]
    real, vectors = (heads < HEADS)[:, None], heads * num_tokens + token
    gain = tl.load(norm_weight + dims, dims < RANK, other=0.0).to(tl.float32)
    q = tl.load(queries + vectors[:, None] * RANK + dims, real & (dims < RANK), other=0.0)
    q = (q * gain).to(q.dtype)
    at = rotary_queries + token * TOKEN_STRIDE + heads[:, None] * HEAD_STRIDE + rotary_dims
    rotary_q = tl.load(at, real & (rotary_dims < ROTARY), other=0.0)

    end = tl.minimum(tl.minimum(tl.load(positions + token) + 1, TOP), (split + 1) * SPLIT_KEYS)
    acc, best, total = start_softmax(q)
    for first in range(split * SPLIT_KEYS, end, BLOCK_KEYS):
        places = first + tl.arange(0, BLOCK_KEYS)
        kv_indices = tl.load(chosen + token * TOP + tl.minimum(places, end - 1)).to(tl.int64)[:, None]
        latent = tl.load(latents + kv_indices * RANK + dims, dims < RANK, other=0.0).to(q.dtype)
        rotary_k = tl.load(rotary_keys + kv_indices * ROTARY + rotary_dims, rotary_dims < ROTARY, other=0.0)
        scores = tl.dot(q, tl.trans(latent), input_precision="ieee")
        scores = tl.dot(rotary_q, tl.trans(rotary_k), scores, input_precision="ieee")
        scores = tl.where((places < end)[None, :], scores * SCALE, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        acc = tl.dot(weights.to(q.dtype), latent, acc * decay[:, None], input_precision="ieee")
        best, total = new_best, total * decay + tl.sum(weights, 1)
    total, vectors = tl.maximum(total, 1e-30), vectors * tl.num_programs(2) + split
    tl.store(partials + vectors[:, None] * RANK + dims, acc / total[:, None] * gain, real & (dims < RANK))
    if lse is not None:
        tl.store(lse + vectors, best + tl.log2(total), heads < HEADS)


@triton.jit
def _merge_splits(
    partials: tl.tensor, lse: tl.tensor, out: tl.tensor, RANK: tl.constexpr, SPLITS: tl.constexpr
) -> None:
    """Combine the splits' partial results for one (head, token), weighted by log-sum-exp."""
    splits, dims = (
        tl.program_id(0) * SPLITS + tl.arange(0, SPLITS),
        tl.arange(0, triton.next_power_of_2(RANK)),
    )
    partial_lse = tl.load(lse + splits)
    weights = tl.exp2(partial_lse - tl.maximum(tl.max(partial_lse), NO_SCORE))
    partial = tl.load(partials + splits[:, None] * RANK + dims[None, :], dims[None, :] < RANK)
    merged = tl.sum(partial * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + tl.program_id(0) * RANK + dims, merged, dims < RANK)


def latent_attention(
    queries: Tensor,
    rotary_queries: Tensor,
    cache: LatentCache,
    chosen: Tensor,
    positions: Tensor,
    scale: float,
) -> Tensor:
    (heads, tokens, rank), top = queries.shape, chosen.shape[1]
    head_blocks, card = triton.cdiv(heads, _BLOCK_HEADS), card_of(queries.device)
    splits = _SPLITS if tokens * head_blocks < card.multiprocessors else 1
    partials = out = torch.empty_like(queries)
    lse = None
    if splits > 1:
        partials = queries.new_empty(heads * tokens, splits, rank, dtype=torch.float32)
        lse = partials.new_empty(heads * tokens, splits)
    _attend_to_chosen[(tokens, head_blocks, splits)](
        *(queries, rotary_queries, *cache, chosen, positions, partials, lse, tokens),
        *(scale * math.log2(math.e), *rotary_queries.stride()[:2], heads, rank, rotary_queries.shape[2], top),
        *(triton.cdiv(top, splits), _BLOCK_HEADS, _BLOCK_KEYS),
        num_warps=8 if rank > 256 else 4,
        num_stages=3 if card.has_large_tiles and queries.element_size() == 2 else 1,
    )
    if splits > 1:
        _merge_splits[(heads * tokens,)](partials, lse, out, rank, splits)
    return out
