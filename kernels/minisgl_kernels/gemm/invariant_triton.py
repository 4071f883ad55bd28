"""A batch-invariant GEMM: every tiling uses the same tensor-core instruction, and sums along K in order."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.elementwise.norm_triton import rms_norm
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.linear_tiling import Tiling, invariant_tiling
from minisgl_kernels.gemm.linear_triton import find_blocks, launch, store_tile
from minisgl_kernels.pdl_triton import wait_for_inputs


@triton.jit(do_not_specialize=("num_rows",))
def _many_rows(
    inputs: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Hopper's TMA fetches the tiles, which leaves the warps to the arithmetic."""
    block, row_block = find_blocks(num_rows, BLOCK_M)
    wait_for_inputs()
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, K, BLOCK_K):
        if ACTIVATION is not None:
            tile = tl.reshape(weight.load([block * (BLOCK_N // 2), 0, first]), (BLOCK_N, BLOCK_K))
        else:
            tile = weight.load([block * BLOCK_N, first])
        acc = tl.dot(inputs.load([row_block * BLOCK_M, first]), tl.trans(tile), acc)
    rows = row_block * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    store_tile(acc, bias, out + rows.to(tl.int64) * N, block, rows < num_rows, N, ACTIVATION, ACCUMULATE)


def invariant_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    card, item_bytes = card_of(inputs.device), weight.element_size()
    inputs = rms_norm(inputs, *epilogue.norm) if epilogue.norm else inputs
    tiling = invariant_tiling(len(inputs), len(weight), item_bytes, card)
    if len(inputs) > 64 and card.has_large_tiles and item_bytes == 2 and weight.shape[1] % 8 == 0:
        return _by_tma(inputs, weight, bias, epilogue, tiling)
    return launch(inputs, weight, bias, epilogue, tiling)


def _by_tma(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue, tiling: Tiling
) -> Tensor:
    """Multiply inputs that are normed already."""
    m, (n, k), (block_m, block_n, block_k) = len(inputs), weight.shape, tiling[:3]
    _, activation, out, accumulate = epilogue
    width = n // 2 if activation else n
    out = inputs.new_empty(m, width) if out is None else out
    tiles = (
        # The gate's rows alternate with the up projection's, as `store_tile` expects them.
        TensorDescriptor(weight, [width, 2, k], [k, width * k, 1], [block_n // 2, 2, block_k])
        if activation
        else TensorDescriptor.from_tensor(weight, [block_n, block_k])
    )
    _many_rows[(cdiv(n, block_n) * cdiv(m, block_m),)](
        *(TensorDescriptor.from_tensor(inputs, [block_m, block_k]), tiles, bias, out, m),
        *(width, k, activation, accumulate, block_m, block_n, block_k),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        launch_pdl=card_of(inputs.device).supports_pdl,
    )
    return out
