"""Penalties and sampling, on float32 logits, [rows, vocabulary].

Sampling parameters stay on the device in `settings`, [slots, len(Setting)], with one slot per running
request. Row r of the logits uses slot `slots[r]`.
"""

import enum

import torch
from torch import Tensor


class Setting(enum.IntEnum):
    """The columns of `settings`, the float32 table of sampling parameters."""

    INVERSE_TEMPERATURE = 0  # 0 is greedy
    TOP_K = 1  # 0 is no limit
    TOP_P = 2
    MIN_P = 3
    PRESENCE_PENALTY = 4
    FREQUENCY_PENALTY = 5
    REPETITION_PENALTY = 6


# In `token_counts`, bit 0 says that the token is in the prompt. The higher bits count it in the output.
IN_PROMPT, IN_OUTPUT = 1, 2

# MurmurHash3's finaliser, as signed 32-bit numbers.
MIX_FIRST, MIX_SECOND = 0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32
BELOW_ONE = 1 - 2**-24
NO_TOKEN = -2


def apply_penalties(logits: Tensor, slots: Tensor, settings: Tensor, token_counts: Tensor) -> None:
    """Apply the repetition, frequency and presence penalties in place.

    `token_counts` is [slots, vocabulary]. Repetition counts the prompt too; the others only the output.
    """
    penalties = settings[slots, Setting.PRESENCE_PENALTY :]
    presence, frequency, repetition = penalties[:, :, None].unbind(1)
    counts = token_counts[slots]
    repeats = counts // IN_OUTPUT
    damped = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits.copy_(torch.where(counts > 0, damped, logits) - frequency * repeats - presence * (repeats > 0))


def sample(
    logits: Tensor,
    slots: Tensor,
    lengths: Tensor,
    settings: Tensor,
    noise_keys: Tensor,
    cutoffs: Tensor | None,
    newest: Tensor,
    drawn: Tensor | None = None,
) -> None:
    """Sample one token per row, and write it to `newest[slots]`, where the next step reads it, and to
    `drawn`.

    `lengths` and `cutoffs` (from `find_cutoffs`) are [rows], and `noise_keys` is int32, [slots, 2]. A row
    whose logits are all NaN or -inf gets NO_TOKEN in `drawn`, and some valid id in `newest`.

    This is the Gumbel-max trick: the argmax of logit / temperature + noise is a sample from the softmax. The
    noise is a hash of the slot's key, the row's length and the token id. So a request samples the same tokens
    in any batch, and there is no generator state that could be lost.
    """
    scores = without_nan(logits)
    inverse_temperature = settings[slots, Setting.INVERSE_TEMPERATURE]
    token_ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    for rows in inverse_temperature.nonzero()[:, 0].split(16):  # few enough to stay in the CPU's cache
        keys = noise_keys[slots[rows]]
        first_key = _mix(keys[:, :1] + _mix(lengths[rows, None]))
        bits = _mix(_mix(token_ids + first_key) ^ _mix(keys[:, 1:] + _mix(first_key)))
        # A small `uniform` gives large noise, so the deciding values lie near 0, where floats are dense.
        uniform = ((_shift_right(bits, 1) + 0.5) * 2**-31).clamp(max=BELOW_ONE)
        noisy = scores[rows] * inverse_temperature[rows, None] - (-(-uniform).log1p()).log()
        if cutoffs is not None:
            noisy.masked_fill_(scores[rows] < cutoffs[rows, None], -torch.inf)
        scores[rows] = noisy
    best, tokens = scores.max(1)
    newest[slots] = tokens.int()
    if drawn is not None:
        drawn[: len(tokens)] = tokens.where(best > -torch.inf, NO_TOKEN)


def without_nan(logits: Tensor) -> Tensor:
    return logits.nan_to_num(-torch.inf, torch.inf, -torch.inf)


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift_right(bits, 16)) * MIX_FIRST
    bits = (bits ^ _shift_right(bits, 13)) * MIX_SECOND
    return bits ^ _shift_right(bits, 16)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """Logical right shift of int32, since PyTorch can't shift uint32."""
    return (bits >> count) & ((1 << (32 - count)) - 1)
