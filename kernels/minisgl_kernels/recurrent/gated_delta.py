"""The gated delta rule of Qwen3.5's linear attention, with the convolution before it and the norm after it.

Q, K and V pass through a short causal convolution and SiLU, and Q and K are L2-normalised. Each value head
keeps a state S [key_dim, value_dim]. A token decays S, adds k ⊗ beta (v - kS), and outputs qS, which is
normed and multiplied by SiLU(z). Consecutive value heads share a key head.

All kernels here take the same arguments:
    qkvz: [tokens, Q | K | V | Z], and ba: [tokens, b | a]. Either may be columns of a wider tensor.
    conv_state: [blocks, width, channels], a ring that has the input of position p at p % width.
    state: [blocks, value heads, key_dim, value_dim] in float32.
    out: [tokens, value heads x value_dim]. Only the rows' tokens are written.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minisgl_kernels.recurrent.rows import StateRows

CHUNK = 64  # tokens of a prefill that update the state at once
L2_EPS = 1e-6


class GatedDeltaWeights(NamedTuple):
    conv: Tensor  # [channels, width] in the model's dtype. The channels are all Q, all K, then all V.
    a_log: Tensor  # [value heads] in float32
    dt_bias: Tensor  # [value heads] in float32
    norm: Tensor  # [value_dim]
    eps: float


def scratch_bytes(key_heads: int, value_heads: int, key_dim: int, value_dim: int, itemsize: int) -> int:
    """What a prefill allocates for each token of the step, decode rows' included. A row adds nothing."""
    convolved = 2 * key_heads * key_dim + value_heads * value_dim
    return (convolved + 2 * value_heads * CHUNK) * itemsize + 4 * value_heads * 4


def gated_delta_decode(
    qkvz: Tensor,
    ba: Tensor,
    weights: GatedDeltaWeights,
    conv_state: Tensor,
    state: Tensor,
    rows: StateRows,
    out: Tensor,
) -> None:
    """Advance each row's state by its one token, and write that token's output."""
    live = rows.starts.diff() > 0
    tokens, blocks = rows.starts[:-1][live].long(), rows.blocks[rows.slots[live]].long()
    positions, (width, channels) = rows.lengths[live].long() - 1, conv_state.shape[1:]
    qkv, z = qkvz[tokens].tensor_split([channels], dim=1)

    conv_state[blocks, positions % width] = qkv
    seen = positions[:, None] + torch.arange(1 - width, 1, device=out.device)
    inputs = conv_state[blocks[:, None], seen % width].masked_fill_(seen[..., None] < 0, 0)
    q, k, v = (heads[:, 0, :, None] for heads in _convolve(inputs, weights.conv, state))
    beta, log_decay = (gate[..., None, None] for gate in _gates(ba[tokens], weights))

    # Each state is updated where it lies: gathering them into a batch takes longer than the arithmetic.
    decay, outputs = log_decay.exp(), torch.empty_like(v)
    for row, (block, position) in enumerate(zip(blocks.tolist(), positions.tolist(), strict=True)):
        current = state[block].mul_(decay[row]) if position else state[block].zero_()
        current.addcmul_(k[row].mT, beta[row] * (v[row] - k[row] @ current))
        outputs[row] = q[row] @ current
    out[tokens] = _gated_norm(outputs[:, :, 0], z, weights)


def gated_delta_prefill(
    qkvz: Tensor,
    ba: Tensor,
    weights: GatedDeltaWeights,
    conv_state: Tensor,
    state: Tensor,
    rows: StateRows,
    out: Tensor,
    *,
    chunk: int = CHUNK,
) -> None:
    """Advance each row's state by its tokens, and write their outputs and the row's snapshots."""
    width, channels = conv_state.shape[1:]
    blocks, snapshots = rows.blocks[rows.slots].tolist(), rows.snapshots[rows.slots].tolist()
    for row, (start, end) in enumerate(pairwise(rows.starts.tolist())):
        if start == end:
            continue
        length, block = int(rows.lengths[row]), blocks[row]
        first = length - (end - start)
        saves = [(at, to) for at, to in [*snapshots[row], (length, block)] if first < at <= length]
        current = state[block].clone() if first else torch.zeros_like(state[block])
        inputs = conv_state[block].roll(-first, 0)  # oldest first
        inputs[: max(width - first, 0)] = 0
        for begin, stop in pairwise(sorted({*range(first, length, chunk), *(at for at, _ in saves)})):
            tokens = slice(start + begin - first, start + stop - first)
            inputs = torch.cat([inputs[1 - width :], qkvz[tokens, :channels]])
            q, k, v = (heads.transpose(0, 1) for heads in _convolve(inputs, weights.conv, state))
            beta, log_decay = _gates(ba[tokens], weights)
            outputs = _advance(current, q, k, v, beta.T, log_decay.T)
            out[tokens] = _gated_norm(outputs.transpose(0, 1), qkvz[tokens, channels:], weights)
            for to in (to for at, to in saves if at == stop):
                state[to], conv_state[to] = current, inputs[-width:].roll(stop, 0)


def invariant_gated_delta(
    qkvz: Tensor,
    ba: Tensor,
    weights: GatedDeltaWeights,
    conv_state: Tensor,
    state: Tensor,
    rows: StateRows,
    out: Tensor,
) -> None:
    """The batch-invariant form of both decode and prefill: every token is computed alone."""
    gated_delta_prefill(qkvz, ba, weights, conv_state, state, rows, out, chunk=1)


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> Tensor:
    """Apply a chunk's tokens to `state` in place, and return their outputs. Heads come first, then tokens.

    What a token adds to the state depends on what the earlier ones added, which is a triangular system.
    """
    total = log_decay.double().cumsum(1)[..., None]  # differences of large sums need the precision
    from_start, between = _decay(total), _decay(total - total.mT).tril()
    beta = beta[..., None]
    updates = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT), beta * (v - from_start * (k @ state)), upper=False, unitriangular=True
    )
    outputs = (from_start * (q @ state)).baddbmm_(between * (q @ k.mT), updates)
    state.mul_(from_start[:, -1:]).baddbmm_(k.mT * between[:, -1:], updates)
    return outputs


def _decay(log_decay: Tensor) -> Tensor:
    # Tiny factors become zero, because subnormal numbers are very slow on a CPU.
    return F.threshold(log_decay.float().clamp(-40, 0).exp(), 1e-17, 0)


def _convolve(inputs: Tensor, conv: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From [..., width - 1 + tokens, channels] to Q, K and V, each [..., tokens, value heads, size]."""
    (heads, key_dim, value_dim), width = state.shape[1:], conv.shape[1]
    inputs, taps, count = inputs.float(), conv.T.contiguous().float(), inputs.shape[-2] - width + 1
    mixed = inputs[..., :count, :] * taps[0]
    for tap in range(1, width):
        mixed.addcmul_(inputs[..., tap : tap + count, :], taps[tap])
    qk, v = F.silu(mixed).tensor_split([-heads * value_dim], dim=-1)
    qk = qk.unflatten(-1, (-1, key_dim))
    qk = qk * (qk.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()
    q, k = qk.repeat_interleave(2 * heads // qk.shape[-2], dim=-2).chunk(2, dim=-2)
    return q * key_dim**-0.5, k, v.unflatten(-1, (heads, value_dim))


def _gates(ba: Tensor, weights: GatedDeltaWeights) -> tuple[Tensor, Tensor]:
    """Return beta and the logarithm of the decay, each [tokens, value heads]."""
    b, a = ba.float().chunk(2, dim=1)
    return b.sigmoid(), -weights.a_log.exp() * F.softplus(a + weights.dt_bias)


def _gated_norm(outputs: Tensor, z: Tensor, weights: GatedDeltaWeights) -> Tensor:
    normed = outputs * (outputs.square().mean(-1, keepdim=True) + weights.eps).rsqrt() * weights.norm
    return (normed.flatten(1) * F.silu(z.float())).to(z.dtype)
