"""The CPU's twin of `sample`. It takes logarithms only for the tokens whose noise could make them win."""

import math

import numpy as np
from numba import prange
from torch import Tensor

from minisgl_kernels.cpu_numba import exp, floats, jit, kernel
from minisgl_kernels.sampling.sampling import BELOW_ONE, MIX_FIRST, MIX_SECOND, NO_TOKEN, Setting

_BLOCK = 512


@jit
def _mix(number: int) -> np.uint32:
    bits = np.uint32(number)
    bits = np.uint32((bits ^ bits >> 16) * MIX_FIRST)
    bits = np.uint32((bits ^ bits >> 13) * MIX_SECOND)
    return np.uint32(bits ^ bits >> 16)


@jit
def _argmax(logits: np.ndarray) -> int:
    best, winner = np.float32(-np.inf), NO_TOKEN
    for token in range(len(logits)):
        if logits[token] > best:
            best, winner = logits[token], token
    return winner


@jit
def _draw(
    logits: np.ndarray, inverse_temperature: np.float32, cutoff: float, keys: np.ndarray, length: int
) -> int:
    best, winner = np.float32(-np.inf), NO_TOKEN
    first_key = _mix(keys[0] + _mix(length))
    second_key = _mix(keys[1] + _mix(first_key))
    uniforms, may_win = np.empty(_BLOCK, np.float32), np.empty(_BLOCK, np.bool_)
    for start in range(0, len(logits), _BLOCK):
        block = logits[start : start + _BLOCK]
        for i in range(len(block)):
            bits = np.int32(_mix(_mix(start + i + first_key) ^ second_key) >> 1)
            uniforms[i] = (np.float32(bits) + np.float32(0.5)) * np.float32(2.0**-31)
            # The noise is below -log(uniform). The factor leaves room for rounding.
            may_win[i] = uniforms[i] < np.float32(2) * exp(block[i] * inverse_temperature - best)
        for i in range(len(block)):
            if may_win[i] and block[i] >= cutoff:
                noise = np.float32(-math.log(-math.log1p(-min(uniforms[i], BELOW_ONE))))
                score = block[i] * inverse_temperature + noise
                if score > best:
                    best, winner = score, start + i
    return winner


@kernel
def _sample(
    threads: int,
    logits: np.ndarray,
    slots: np.ndarray,
    lengths: np.ndarray,
    settings: np.ndarray,
    noise_keys: np.ndarray,
    cutoffs: np.ndarray,
    newest: np.ndarray,
    drawn: np.ndarray,
) -> None:
    for row in prange(len(logits)):
        slot, cutoff = slots[row], cutoffs[row] if len(cutoffs) else -np.inf
        inverse_temperature = settings[slot, Setting.INVERSE_TEMPERATURE.value]
        if not inverse_temperature:
            drawn[row] = _argmax(logits[row])
        else:
            drawn[row] = _draw(logits[row], inverse_temperature, cutoff, noise_keys[slot], lengths[row])
    for row in range(len(logits)):
        newest[slots[row]] = max(0, drawn[row])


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
    drawn = newest.new_empty(len(logits)) if drawn is None else drawn
    tables = (one.numpy() for one in (logits, slots, lengths, settings, noise_keys))
    _sample(*tables, floats(cutoffs), newest.numpy(), drawn.numpy())
