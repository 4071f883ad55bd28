"""The absorbed form: queries take on the keys' up-projection, and attend to the cached latents as they are.

It reads each latent once for all heads, and so suits decoding and short chunks.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minisgl_kernels.attention.rows import PagedRows, kv_indices_of
from minisgl_kernels.latent.softmax import attend_to_slice
from minisgl_kernels.latent.sparse import LatentCache
from minisgl_kernels.latent.tiling import Tiling

SLICE_KEYS = 4096  # how many latents PyTorch gathers at once
MIN_SPLIT_TILES = 4  # of keys; a shorter split would write more partial results than it reads latents


class KVSplits(NamedTuple):
    """Split-KV for some rows: a program attends one tile of a row's queries to one split of its keys."""

    tiling: Tiling
    num_splits: int  # the work is cut into about so many, and fewer than twice as many are partial
    max_tokens: int  # the rows have no more
    split_keys: Tensor  # [1]: how many keys make a split
    programs: Tensor  # [rows + 1]: cumulative counts of programs
    partials: Tensor  # [rows + 1]: the same, counting only rows with several splits


def split_latent_rows(rows: PagedRows, heads: int, max_tokens: int, tiling: Tiling, count: int) -> KVSplits:
    """Choose one length of split for all rows, so that a long row gets most of the programs."""
    tiles = (rows.starts.diff() * heads + tiling.queries - 1) // tiling.queries
    work = (tiles.long() * rows.lengths).sum(0, keepdim=True)
    split_keys = (work // (count * tiling.keys) + 1).clamp(min=MIN_SPLIT_TILES) * tiling.keys
    splits = (rows.lengths + split_keys - 1) // split_keys
    programs, partials = (F.pad((tiles * n).cumsum(0), (1, 0)).int() for n in (splits, splits * (splits > 1)))
    return KVSplits(tiling, count, max_tokens, split_keys.int(), programs, partials)


def absorbed_attention(
    queries: Tensor,
    rotary_queries: Tensor,
    cache: LatentCache,
    out: Tensor,
    rows: PagedRows,
    page_size: int,
    splits: KVSplits,
    scale: float,
) -> None:
    """Write each head's attention-weighted sum of latents to `out`. Rows of length 0 are left alone.

    `queries` and `out` are [heads, tokens, rank], and `rotary_queries` is [tokens, heads, rotary size].
    `splits` only divides the work, so PyTorch has no use for it.
    """
    starts, rank = rows.starts.tolist(), queries.shape[2]
    for row, length in enumerate(rows.lengths.tolist()):
        tokens, count = slice(starts[row], starts[row + 1]), starts[row + 1] - starts[row]
        if not length:
            continue
        q = queries[:, tokens].float() * cache.norm_weight
        q = torch.cat([q, rotary_queries[tokens].transpose(0, 1)], 2) * scale
        attended, lse = q.new_zeros(len(q), count, rank), q.new_full((len(q), count, 1), -torch.inf)
        for first in range(0, length, SLICE_KEYS):
            positions = torch.arange(first, min(first + SLICE_KEYS, length), device=q.device)
            kv_indices = kv_indices_of(rows.page_table, rows.slots[row], positions, page_size)
            keys = torch.cat([part.index_select(0, kv_indices).float() for part in cache[:2]], 1)
            attend_to_slice(q, keys, keys[:, :rank], length - count - first, attended, lse)
        out[:, tokens] = attended * cache.norm_weight
