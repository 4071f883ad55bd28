"""Quantises a GEMM's inputs to FP8, with a scale for each group of a row, after any norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.elementwise.norm import Norm
from minisgl_kernels.gemm import quantised
from minisgl_kernels.pdl_triton import wait_for_inputs

_FP8_MAX = tl.constexpr(quantised.FP8_MAX)
_BLOCK = 2048


@triton.jit(do_not_specialize=("padded_rows",))
def _round_inputs(
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    padded_rows: int,
    norm: tl.tensor,
    eps: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = triton.cdiv(WIDTH, BLOCK_GROUPS * GROUP)
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    groups = tl.program_id(0) % BLOCKS * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    columns = groups * GROUP + tl.arange(0, GROUP)[None, :]
    inside = groups < WIDTH // GROUP
    if norm is not None:
        gain = tl.load(norm + columns, inside, other=0.0).to(tl.float32)
    wait_for_inputs()
    x = tl.load(inputs + row * WIDTH + columns, inside, other=0.0).to(tl.float32)
    if norm is not None:
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain
    scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-12) / _FP8_MAX
    tl.store(values + row * WIDTH + columns, x * (1 / scale), inside)
    tl.store(scales + groups * padded_rows + row, scale, inside)


@triton.jit
def _round_rows(
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    norm: tl.tensor,
    eps: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    wait_for_inputs()
    x = tl.load(inputs + row * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)
    if norm is not None:
        gain = tl.load(norm + columns, columns < WIDTH, other=0.0).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-12) / _FP8_MAX
    tl.store(values + row * WIDTH + columns, x * (1 / scale), columns < WIDTH)
    tl.store(scales + row, scale)


def round_rows(inputs: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """Return FP8 values [rows, K], and one scale for each whole row: [rows, 1]."""
    (rows, width), block = inputs.shape, triton.next_power_of_2(inputs.shape[1])
    values = inputs.new_empty(rows, width, dtype=quantised.FP8)
    scales = inputs.new_empty(rows, 1, dtype=torch.float32)
    _round_rows[(rows,)](
        *(inputs, values, scales, *(norm or (None, 0)), width, block),
        num_warps=min(16, max(1, block // 512)),
        launch_pdl=card_of(inputs.device).supports_pdl,
    )
    return values, scales


def round_inputs(inputs: Tensor, norm: Norm | None, group: int) -> tuple[Tensor, Tensor]:
    """Return FP8 values [rows, K] and scales [groups, rows], padded to a multiple of four rows for cuBLAS."""
    rows, width = inputs.shape
    padded_rows = cdiv(rows, 4) * 4
    values = inputs.new_empty(padded_rows, width, dtype=quantised.FP8)
    scales = inputs.new_empty(width // group, padded_rows, dtype=torch.float32)
    block = triton.next_power_of_2(width if norm else min(width, _BLOCK))  # a norm needs the whole row
    _round_inputs[(rows * cdiv(width, block),)](
        *(inputs, values, scales, padded_rows, *(norm or (None, 0)), width, group, block // group),
        num_warps=min(16, max(1, block // 512)),
        launch_pdl=card_of(inputs.device).supports_pdl,
    )
    return values, scales
