import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels import sampling
from minisgl_kernels.sampling import Setting

_BLOCK = 2048
_NUM_SETTINGS = tl.constexpr(len(Setting))
_INVERSE_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _PRESENCE, _FREQUENCY, _REPETITION = (
    tl.constexpr(int(column)) for column in Setting
)
_IN_OUTPUT = tl.constexpr(sampling.IN_OUTPUT)
_MIX_FIRST = tl.constexpr(sampling.MIX_FIRST % 2**32)
_MIX_SECOND = tl.constexpr(sampling.MIX_SECOND % 2**32)
_BELOW_ONE = tl.constexpr(sampling.BELOW_ONE)
_INF = tl.constexpr(float("inf"))


@triton.jit
def _load_logits(row: tl.tensor, token_ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """A NaN must never win, nor keep a search from ending."""
    logits = tl.load(row + token_ids, token_ids < VOCAB, other=-_INF)
    return tl.where(logits == logits, logits, -_INF)


@triton.jit(do_not_specialize=("slots",))
def _apply_penalties(
    logits: tl.tensor,
    slots: tl.tensor,
    settings: tl.tensor,
    token_counts: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    settings += slot * _NUM_SETTINGS
    token_ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    counts = tl.load(token_counts + slot * VOCAB + token_ids, token_ids < VOCAB, other=0)
    at = logits + tl.program_id(0).to(tl.int64) * VOCAB + token_ids
    seen = tl.load(at, counts > 0, other=0.0)
    repetition, repeats = tl.load(settings + _REPETITION), counts // _IN_OUTPUT
    seen = tl.where(seen > 0, seen / repetition, seen * repetition) - tl.load(settings + _FREQUENCY) * repeats
    tl.store(at, seen - tl.where(repeats > 0, tl.load(settings + _PRESENCE), 0.0), counts > 0)


def apply_penalties(logits: Tensor, slots: Tensor, settings: Tensor, token_counts: Tensor) -> None:
    rows, vocab = logits.shape
    _apply_penalties[(rows, triton.cdiv(vocab, _BLOCK))](logits, slots, settings, token_counts, vocab, _BLOCK)


@triton.jit
def _split_at(
    row: tl.tensor,
    pivot: tl.tensor,
    best: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight of the logits at or above `pivot`, the least of them, and the greatest of the others.

    A logit weighs its unnormalised probability, which is 1 where the inverse temperature is 0.
    """
    weight = tl.zeros((BLOCK,), tl.float32)
    above, below = tl.full((BLOCK,), _INF, tl.float32), tl.full((BLOCK,), -_INF, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        logits = _load_logits(row, first + tl.arange(0, BLOCK), VOCAB)
        passes = logits >= pivot
        weight += tl.where(passes, tl.exp((tl.maximum(logits, pivot) - best) * inverse_temperature), 0.0)
        above = tl.minimum(above, tl.where(passes, logits, _INF))
        below = tl.maximum(below, tl.where(passes, -_INF, logits))
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _bisect(
    row: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
    wanted: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The greatest logit from `low` up that, with those above it, weighs `wanted`. No sort is needed."""
    high = best
    while low < high:
        middle = low * 0.5 + high * 0.5
        weight, above, below = _split_at(
            row, tl.where(middle > low, middle, high), best, inverse_temperature, VOCAB, BLOCK
        )
        # Both bounds move onto real logits, so they meet in a few passes.
        low, high = tl.where(weight >= wanted, above, low), tl.where(weight >= wanted, high, below)
    return low


@triton.jit(do_not_specialize=("slots",))
def _find_cutoffs(
    logits: tl.tensor,
    slots: tl.tensor,
    settings: tl.tensor,
    cutoffs: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * VOCAB
    settings += tl.load(slots + tl.program_id(0)) * _NUM_SETTINGS
    inverse_temperature = tl.load(settings + _INVERSE_TEMPERATURE)
    top_k, top_p, min_p = tl.load(settings + _TOP_K), tl.load(settings + _TOP_P), tl.load(settings + _MIN_P)

    lows, highs = tl.full((BLOCK,), _INF, tl.float32), tl.full((BLOCK,), -_INF, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        block = _load_logits(row, first + tl.arange(0, BLOCK), VOCAB)
        lows, highs = tl.minimum(lows, tl.where(block > -_INF, block, _INF)), tl.maximum(highs, block)
    cutoff, best = tl.min(lows), tl.max(highs)

    if top_k > 0:
        cutoff = _bisect(row, cutoff, best, top_k, 0.0, VOCAB, BLOCK)
    if top_p < 1:
        mass, _, _ = _split_at(row, cutoff, best, inverse_temperature, VOCAB, BLOCK)
        cutoff = _bisect(row, cutoff, best, top_p * mass, inverse_temperature, VOCAB, BLOCK)
    if min_p > 0:
        cutoff = tl.maximum(cutoff, best + tl.log(min_p) / inverse_temperature)
    tl.store(cutoffs + tl.program_id(0), cutoff)


def find_cutoffs(logits: Tensor, slots: Tensor, settings: Tensor) -> Tensor:
    rows, vocab = logits.shape
    cutoffs = logits.new_empty(rows)
    block = min(8192, triton.next_power_of_2(vocab))
    _find_cutoffs[(rows,)](logits, slots, settings, cutoffs, vocab, block, num_warps=max(1, block // 256))
    return cutoffs


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _MIX_FIRST
    bits = (bits ^ (bits >> 13)) * _MIX_SECOND
    return bits ^ (bits >> 16)


@triton.jit(do_not_specialize=("slots", "lengths"))
def _best_of_blocks(
    logits: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    settings: tl.tensor,
    noise_keys: tl.tensor,
    cutoffs: tl.tensor,
    block_scores: tl.tensor,
    block_tokens: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, block = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots + row)
    token_ids = block * BLOCK + tl.arange(0, BLOCK)
    scores = _load_logits(logits + row.to(tl.int64) * VOCAB, token_ids, VOCAB)
    inverse_temperature = tl.load(settings + slot * _NUM_SETTINGS + _INVERSE_TEMPERATURE)
    if inverse_temperature > 0:
        if cutoffs is not None:
            scores = tl.where(scores < tl.load(cutoffs + row), -_INF, scores)
        first_key = tl.load(noise_keys + 2 * slot).to(tl.uint32)
        first_key = _mix(first_key + _mix(tl.load(lengths + row).to(tl.uint32)))
        second_key = _mix(tl.load(noise_keys + 2 * slot + 1).to(tl.uint32) + _mix(first_key))
        bits = _mix(_mix(token_ids.to(tl.uint32) + first_key) ^ second_key)
        uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, _BELOW_ONE)
        # -log(1 - u), by its series where the subtraction would lose u's digits.
        series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
        exponential = tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform))
        scores = scores * inverse_temperature - tl.log(exponential)
    score, index = tl.max(scores, 0, return_indices=True)
    tl.store(block_scores + row * tl.num_programs(1) + block, score)
    tl.store(block_tokens + row * tl.num_programs(1) + block, block * BLOCK + index)


@triton.jit
def _best_of_row(
    block_scores: tl.tensor,
    block_tokens: tl.tensor,
    tokens: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, blocks = tl.program_id(0) * COUNT, tl.arange(0, BLOCK)
    best = tl.argmax(tl.load(block_scores + first + blocks, blocks < COUNT, other=-_INF), 0)
    tl.store(tokens + tl.program_id(0), tl.load(block_tokens + first + best))


def sample(
    logits: Tensor,
    slots: Tensor,
    lengths: Tensor,
    settings: Tensor,
    noise_keys: Tensor,
    cutoffs: Tensor | None,
) -> Tensor:
    rows, vocab = logits.shape
    count = triton.cdiv(vocab, _BLOCK)
    scores = logits.new_empty(rows, count)
    candidates = logits.new_empty(rows, count, dtype=torch.int32)
    tokens = candidates.new_empty(rows)
    _best_of_blocks[(rows, count)](
        logits, slots, lengths, settings, noise_keys, cutoffs, scores, candidates, vocab, _BLOCK, num_warps=8
    )
    _best_of_row[(rows,)](scores, candidates, tokens, count, triton.next_power_of_2(count), num_warps=1)
    return tokens
