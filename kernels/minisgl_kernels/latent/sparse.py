"""Sparse multi-head latent attention (MLA). The cache holds one latent and one rotary key per token.

Prefill and decode take the same path: the indexer picks each token's keys, and the token attends to those.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_TOKEN_BLOCK = 64  # tokens per chunk, which bounds the memory of the gathered latents


class LatentCache(NamedTuple):
    """One layer's MLA cache, which all heads share."""

    latents: Tensor  # [KV indices, rank], normalised but without the norm's weight, so they fit FP8's range
    rotary_keys: Tensor  # [KV indices, rotary size]
    norm_weight: Tensor  # [rank], applied when the latents are read


def rotate_pairs(vectors: Tensor, cos_sin: Tensor, adjacent: bool = True) -> None:
    """Apply RoPE in place: to adjacent pairs (GPT-J style), or else to pairs with one number in each half.

    `vectors` is [tokens, heads, rotary size], and may be a strided view. `cos_sin` is from `rope_table`.
    """
    shape, axis = ((-1, 2), 3) if adjacent else ((2, -1), 2)
    first, second = vectors.float().unflatten(2, shape).unbind(axis)
    cos, sin = cos_sin.chunk(2, dim=1)
    vectors.copy_(torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(2))


def latent_attention(
    queries: Tensor,
    rotary_queries: Tensor,
    cache: LatentCache,
    chosen: Tensor,
    positions: Tensor,
    scale: float,
) -> Tensor:
    """Return each head's attention-weighted sum of latents, [heads, tokens, rank].

    `queries` is [heads, tokens, rank], with the key up-projection absorbed, and `rotary_queries` is
    [tokens, heads, rotary size]. `chosen`, [tokens, top], has the KV indices that each token attends to. For
    a token at position p, only the first p + 1 of them count.
    """
    out = torch.empty_like(queries)
    for first in range(0, len(chosen), _TOKEN_BLOCK):
        tokens = slice(first, first + _TOKEN_BLOCK)
        count = min(chosen.shape[1], int(positions[tokens].max()) + 1)
        visible = torch.arange(count, device=chosen.device) <= positions[tokens, None]
        kv_indices = chosen[tokens, :count].where(visible, chosen[tokens, :1])
        latents = cache.latents[kv_indices].float() * cache.norm_weight
        scores = queries[:, tokens].transpose(0, 1).float() @ latents.mT
        scores += rotary_queries[tokens].float() @ cache.rotary_keys[kv_indices].float().mT
        weights = (scores * scale).where(visible[:, None], -torch.inf).softmax(-1)
        out[:, tokens] = (weights @ latents).transpose(0, 1)
    return out
