import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.elementwise.norm import Norm
from minisgl_kernels.pdl_triton import wait_for_inputs


@triton.jit
def _rms_norm(
    hidden: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = tl.load(weight + columns, inside).to(tl.float32)
    wait_for_inputs()
    row = tl.load(hidden + at, inside, other=0.0).to(tl.float32)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * scale, inside)


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, width = hidden.shape
    out = torch.empty_like(hidden)
    block = 1 << (width - 1).bit_length()
    _rms_norm[(rows,)](
        *(hidden, weight, out, eps, width, block),
        num_warps=min(16, max(1, block // 512)),
        launch_pdl=card_of(hidden.device).supports_pdl,
    )
    return out


@triton.jit
def _normalised(row: tl.tensor, eps: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps)


@triton.jit
def _add_normed(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    eps: tl.constexpr,
    scale: tl.tensor,
    branch_weights: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(weight + columns, inside, other=0.0).to(tl.float32)
    factor = 1.0 if scale is None else tl.load(scale).to(tl.float32)
    if branch_weights is not None:
        first_gains = tl.load(branch_weights + columns, inside, other=0.0).to(tl.float32)
        second_gains = tl.load(branch_weights + WIDTH + columns, inside, other=0.0).to(tl.float32)
    wait_for_inputs()
    # All loads come before the first sum, so that they wait for memory together.
    row = tl.load(update + at, inside, other=0.0).to(tl.float32)
    before = tl.load(residual + at, inside, other=0.0).to(tl.float32)
    if branch_weights is not None:
        second = tl.load(update + tl.num_programs(0).to(tl.int64) * WIDTH + at, inside, other=0.0)
        row = _normalised(row, eps, WIDTH) * first_gains
        row += _normalised(second.to(tl.float32), eps, WIDTH) * second_gains
    tl.store(residual + at, (before + _normalised(row, eps, WIDTH) * gains) * factor, inside)


def add_normed(
    residual: Tensor,
    update: Tensor,
    norm: Norm,
    scale: Tensor | None = None,
    branch_weights: Tensor | None = None,
) -> Tensor:
    rows, width = residual.shape
    block = 1 << (width - 1).bit_length()
    _add_normed[(rows,)](
        *(residual, update, *norm, scale, branch_weights, width, block),
        num_warps=min(16, max(1, block // 512)),
        launch_pdl=card_of(residual.device).supports_pdl,
    )
    return residual
