"""Groups a step's pairs by expert, and shares them out as the tiles of a grouped GEMM.

A pair is one choice of one token, numbered token x per_token + place.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.pdl_triton import wait_for_inputs


class Groups(NamedTuple):
    """Each expert's pairs. One token's experts all differ, so then `members` has each pair's expert."""

    members: Tensor  # [experts, tokens], of which each expert fills the first `counts`
    counts: Tensor | None  # None for one token
    tokens: int
    experts: int
    pairs: int

    def most_tiles(self, block_pairs: int) -> int:
        """Count the tiles that the worst routing needs."""
        return min(self.pairs, self.experts + self.pairs // block_pairs)


@triton.jit(do_not_specialize=("num_tokens",))
def _group_pairs(
    choices: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    num_tokens: int,
    PER_TOKEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program lists one expert's pairs."""
    expert, count = tl.program_id(0), 0
    wait_for_inputs()
    for first in range(0, num_tokens * PER_TOKEN, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        ours = tl.load(choices + pairs, pairs < num_tokens * PER_TOKEN, other=-1) == expert
        tl.store(members + expert * num_tokens + count + tl.cumsum(ours.to(tl.int32)) - 1, pairs, ours)
        count += tl.sum(ours.to(tl.int32))
    tl.store(counts + expert, count)


def group_pairs(choices: Tensor, experts: int) -> Groups:
    (tokens, per_token), pairs = choices.shape, choices.numel()
    if tokens == 1:
        return Groups(choices, None, tokens, experts, pairs)
    members, counts = choices.new_empty(experts, tokens), choices.new_empty(experts)
    block, warps = (1024, 4) if pairs <= 1024 else (4096, 16)  # each round of the scan waits for memory
    _group_pairs[(experts,)](
        *(choices, members, counts, tokens, per_token, block),
        num_warps=warps,
        launch_pdl=card_of(choices.device).supports_pdl,
    )
    return Groups(members, counts, tokens, experts, pairs)


@triton.jit
def find_pairs(
    tile: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    num_tokens: int,
    EXPERTS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Find a tile's expert, its pairs, and which of those are real. A spare tile's expert does not exist."""
    experts, places = tl.arange(0, triton.next_power_of_2(EXPERTS)), tl.arange(0, BLOCK_PAIRS)
    if counts is None:
        expert, pairs, real = tl.load(members + tile), tile + places, places == 0
    else:
        tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, other=0), BLOCK_PAIRS)
        earlier = tl.cumsum(tiles) <= tile
        expert = tl.sum(earlier.to(tl.int32))
        places += (tile - tl.sum(tl.where(earlier, tiles, 0))) * BLOCK_PAIRS
        real = places < tl.load(counts + expert, expert < EXPERTS, other=0)
        pairs = tl.load(members + expert * num_tokens + places, real, other=0)
    return expert.to(tl.int64), pairs.to(tl.int64), real
