"""Launches the gated delta rule's kernels: one for a decode, and four for a prefill."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from minisgl_kernels.card import Card, card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.recurrent.delta_scan_triton import scan, solve
from minisgl_kernels.recurrent.delta_tokens_triton import convolve, decode, gated_norm
from minisgl_kernels.recurrent.gated_delta import CHUNK, GatedDeltaWeights
from minisgl_kernels.recurrent.rows import StateRows

CONV_TILE = 64  # tokens of a program
CONV_BLOCK = 32  # tokens that it takes at once
NORM_BLOCK = 16


class Tiling(NamedTuple):
    warps: int = 4  # of `solve` and `scan`
    scan_values: int = 64  # columns of the state that a program holds
    scan_stages: int = 3
    scan_waves: int = 4  # programs for each multiprocessor, beyond which a program takes several rows


def delta_tiling(itemsize: int, card: Card, invariant: bool) -> Tiling:
    """The smaller tiles fit in Ada's 99 KB of shared memory."""
    if invariant:
        return Tiling(scan_values=32, scan_waves=16)
    if itemsize == 4:
        return Tiling(warps=8, scan_values=16, scan_stages=1)
    return Tiling() if card.has_large_tiles else Tiling(scan_stages=2)


def _decode_values(programs: int, value_dim: int, card: Card) -> int:
    """How many columns of its state a decode's program holds at once.

    A few programs load all of theirs while the previous kernel runs. Many take a quarter at a time, so
    that more of them share a multiprocessor, and some load while others compute.
    """
    return value_dim if programs <= 2 * card.multiprocessors else value_dim // 4


def gated_delta_decode(
    qkvz: Tensor,
    ba: Tensor,
    weights: GatedDeltaWeights,
    conv_state: Tensor,
    state: Tensor,
    rows: StateRows,
    out: Tensor,
) -> None:
    card, (_, heads, _, value_dim) = card_of(out.device), state.shape
    decode[(heads, len(rows.slots))](
        *(qkvz, ba, *weights, conv_state, state, out, *rows),
        *(tensor.stride(0) for tensor in (qkvz, ba, conv_state, state, out)),
        WIDTH=conv_state.shape[1],
        BLOCK_VALUES=_decode_values(heads * len(rows.slots), value_dim, card),
        **_head_constants(conv_state, state),
        launch_pdl=card.supports_pdl,
    )


def _prefill(
    qkvz: Tensor,
    ba: Tensor,
    weights: GatedDeltaWeights,
    conv_state: Tensor,
    state: Tensor,
    rows: StateRows,
    out: Tensor,
    *,
    invariant: bool,
) -> None:
    card, sizes = card_of(out.device), _head_constants(conv_state, state)
    tiling = delta_tiling(out.element_size(), card, invariant)
    (_, width, channels), (_, heads, key_dim, value_dim) = conv_state.shape, state.shape
    tokens, num_rows, snapshots = len(qkvz), len(rows.slots), rows.snapshots.shape[1]
    # The compiler might fuse a product and a sum for some of a tile's tokens, and not for others.
    options = {"launch_pdl": card.supports_pdl, "enable_fp_fusion": not invariant}

    qkv, gates = qkvz.new_empty(tokens, channels), state.new_empty(tokens, heads, 2)
    convolve[((tokens // CONV_TILE + num_rows) * (2 * sizes["KEY_HEADS"] + heads),)](
        *(qkvz, ba, weights.conv, weights.a_log, weights.dt_bias, conv_state, qkv, gates, *rows, num_rows),
        *(qkvz.stride(0), ba.stride(0), conv_state.stride(0), width, snapshots),
        TILE=CONV_TILE,
        BLOCK=max(CONV_BLOCK, 1 << (width - 1).bit_length()),
        **sizes,
        **options,
    )
    factors, matrices = gates, None
    if not invariant:
        factors, matrices = torch.empty_like(gates), qkvz.new_empty(tokens, heads, 2, CHUNK)
        solve[((tokens // CHUNK + num_rows) * heads,)](
            *(qkv, gates, matrices, factors, *rows, num_rows, snapshots),
            **sizes,
            **options,
            num_warps=tiling.warps,
            maxnreg=255,
        )
    # Most of a graph's rows are empty, and a program for each would take longer than a short prompt.
    block_values = min(tiling.scan_values, value_dim)
    programs = heads * value_dim // block_values
    scan[(programs, min(num_rows, cdiv(tiling.scan_waves * card.multiprocessors, programs)))](
        *(qkv, factors, matrices, state, out, *rows, num_rows, state.stride(0), out.stride(0), snapshots),
        BLOCK_VALUES=block_values,
        STAGES=tiling.scan_stages,
        **sizes,
        **options,
        num_warps=tiling.warps,
    )
    gated_norm[(cdiv(tokens * heads, NORM_BLOCK),)](
        *(qkvz[:, channels:], weights.norm, weights.eps, out, rows.starts, num_rows),
        *(qkvz.stride(0), out.stride(0), NORM_BLOCK, heads, key_dim, value_dim),
        **options,
    )


gated_delta_prefill = partial(_prefill, invariant=False)
invariant_gated_delta = partial(_prefill, invariant=True)


def _head_constants(conv_state: Tensor, state: Tensor) -> dict[str, int]:
    _, heads, key_dim, value_dim = state.shape
    key_heads = (conv_state.shape[2] - heads * value_dim) // (2 * key_dim)
    return {"KEY_HEADS": key_heads, "HEADS": heads, "KEY_DIM": key_dim, "VALUE_DIM": value_dim}
