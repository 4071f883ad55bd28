"""Causal attention in PyTorch to one slice of the keys at a time, so that memory is bounded at any length."""

import torch
from torch import Tensor

MAX_SCORES = 2**23  # that exist at once


def attend_to_slice(
    queries: Tensor, keys: Tensor, values: Tensor, ahead: int, attended: Tensor, lse: Tensor
) -> None:
    """Merge the attention to a slice of the keys into `attended`, that to earlier slices, by log-sum-exp.

    All are float32. `queries` is [heads, tokens, size], and scaled already. `keys` and `values` are
    [heads, keys, size], or [keys, size] if the heads share them. The first query's position is `ahead` of
    the first key's. `attended`, [heads, tokens, size], starts as zeros, and `lse`, [heads, tokens, 1], as
    minus infinity.
    """
    (heads, tokens, _), count = queries.shape, keys.shape[-2]
    step = max(1, MAX_SCORES // (heads * count))
    for first in range(max(0, -ahead), tokens, step):
        last = min(first + step, tokens)
        block, seen = slice(first, last), min(count, ahead + last)
        scores = queries[:, block].contiguous() @ keys[..., :seen, :].mT
        if seen > ahead + first + 1:
            positions = torch.arange(ahead + first, ahead + last, device=scores.device)[:, None]
            scores.masked_fill_(torch.arange(seen, device=scores.device) > positions, -torch.inf)
        merged = lse[:, block].logaddexp(scores.logsumexp(-1, keepdim=True))
        attended[:, block] *= (lse[:, block] - merged).exp()
        attended[:, block] += scores.sub_(merged).exp_() @ values[..., :seen, :]
        lse[:, block] = merged
