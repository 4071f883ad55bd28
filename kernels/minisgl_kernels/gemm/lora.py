"""LoRA for a batch whose tokens have different adapters, or none."""

from torch import Tensor

from minisgl_kernels.gemm.epilogue import Epilogue, Gemm
from minisgl_kernels.gemm.invariant import invariant_linear
from minisgl_kernels.gemm.linear import linear

TILE_TOKENS = 16
SPLIT_BYTES = 2048  # the Triton twin keeps a float32 partial sum for each so many bytes of inputs


def add_lora(inputs: Tensor, a: Tensor, b: Tensor, tiles: Tensor, out: Tensor, gemm: Gemm = linear) -> None:
    """Add B A x to `out`, [tokens, N], for each row x of `inputs`, [tokens, K], that has an adapter.

    `a` is [adapters, rank, K] and `b` [adapters, N, rank]. Each row of `tiles`, int32 [any, 1 + TILE_TOKENS],
    holds an adapter and then some of its tokens. -1 fills the rest, and the unused tiles, which come last.
    Only an adapter's last tile may be partly filled.
    """
    for adapter in set(tiles[:, 0].tolist()) - {-1}:
        tokens = tiles[tiles[:, 0] == adapter, 1:]
        tokens = tokens[tokens >= 0]
        low_rank = gemm(inputs[tokens], a[adapter], None, Epilogue())
        out[tokens] += gemm(low_rank, b[adapter], None, Epilogue())


def invariant_add_lora(inputs: Tensor, a: Tensor, b: Tensor, tiles: Tensor, out: Tensor) -> None:
    """The batch-invariant form of `add_lora`."""
    add_lora(inputs, a, b, tiles, out, invariant_linear)
