"""Prepares GEMMs of many rows and an FP8 weight for cuBLAS, by rounding the inputs or widening the weight."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import Card
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.elementwise.norm import Norm
from minisgl_kernels.gemm.fp8.inputs_triton import round_inputs, round_rows
from minisgl_kernels.gemm.fp8.widen_triton import fp8_argument, widen_fp8
from minisgl_kernels.gemm.quantised import FP8, SMALLEST_KERNEL_GROUP, Quantised
from minisgl_kernels.pdl_triton import wait_for_inputs

_CUBLAS_BLOCK = 128
_RUN = tl.constexpr(SMALLEST_KERNEL_GROUP)  # so many neighbouring weights always share a scale
_BLOCK_RUNS = 128


def fp8_by_cublas(inputs: Tensor, norm: Norm | None, weight: Quantised) -> Tensor:
    """Round the inputs to FP8, and multiply by a weight that `cublas_takes`."""
    if weight.by_channel:
        return _scaled_mm(*round_rows(inputs, norm), weight)
    values, scales = round_inputs(inputs, norm, weight.group_k)
    return _scaled_mm(values, scales.T, weight)[: len(inputs)]


def cublas_takes(weight: Quantised, dtype: torch.dtype) -> bool:
    if weight.by_channel:
        fits = len(weight.values) % 16 == 0
    else:
        fits = weight.group_n == weight.group_k == _CUBLAS_BLOCK and weight.scales.shape[1] % 4 == 0
    return fits and dtype == torch.bfloat16 and _cublas_scales(weight.values.device, weight.by_channel)


def _scaled_mm(values: Tensor, scales: Tensor, weight: Quantised) -> Tensor:
    return torch._scaled_mm(values, weight.values.T, scales, weight.scales.T, out_dtype=torch.bfloat16)


@functools.cache
def _cublas_scales(device: torch.device, by_channel: bool) -> bool:
    """Try whether cuBLAS takes scales by channel, or by block, as it does on Hopper from CUDA 12.9 on."""
    size = 4 * _CUBLAS_BLOCK
    group_n, group_k = (1, size) if by_channel else (_CUBLAS_BLOCK, _CUBLAS_BLOCK)
    values = torch.zeros(size, size, device=device).to(FP8)
    weight = Quantised(values, torch.ones(size // group_n, size // group_k, device=device), group_n, group_k)
    scales = weight.scales if by_channel else torch.ones(size // group_k, size, device=device).T
    try:
        _scaled_mm(values, scales, weight)
    except (RuntimeError, ValueError):
        return False
    return device.type == "cuda"


@triton.jit(do_not_specialize=("first_row", "num_rows"))
def _widen_rows(
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    first_row: int,
    num_rows: int,
    K: tl.constexpr,
    GROUP_N: tl.constexpr,
    GROUP_K: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
) -> None:
    """Write some rows of a weight to `out`, times their scales."""
    runs = tl.program_id(0) * BLOCK_RUNS + tl.arange(0, BLOCK_RUNS)[:, None]
    inside, at = runs < num_rows * (K // _RUN), runs * _RUN + tl.arange(0, _RUN)[None, :]
    rows, groups = first_row + runs // (K // _RUN), runs % (K // _RUN) // (GROUP_K // _RUN)
    tile = tl.load(weight + tl.cast(first_row, tl.int64) * K + at, inside, other=0.0)
    scale = tl.load(scales + rows // GROUP_N * (K // GROUP_K) + groups, inside, other=0.0)
    wait_for_inputs()
    tl.store(out + at, widen_fp8(tile, tl.float32) * scale, inside)


def widen_rows(weight: Quantised, card: Card, first: int, out: Tensor) -> Tensor:
    """Fill `out` with the weight's rows from `first` on."""
    _widen_rows[(cdiv(out.numel(), _BLOCK_RUNS * SMALLEST_KERNEL_GROUP),)](
        *(fp8_argument(weight.values, card), weight.scales, out, first, *out.shape),
        *(weight.group_n, weight.group_k, _BLOCK_RUNS),
        launch_pdl=card.supports_pdl,
    )
    return out
