"""`quant_method: w4afp8`: routed experts in 4-bit integers, and other matrices in block FP8 or floats."""

from dataclasses import dataclass
from functools import partial

import torch

from minisgl.checkpoint.formats.block_scaled import BlockScaled
from minisgl.layers.weight_format import Piece, StoredTensor
from minisgl_kernels.gemm.epilogue import Gemm
from minisgl_kernels.gemm.quantised import Quantised, dequantised_gemm
from minisgl_kernels.selection import Kernels

_INT4_STD = 4.6  # of numbers drawn evenly from -8 to 7


@dataclass(frozen=True)
class Int4(BlockScaled):
    dtype, per_byte = torch.int8, 2

    def stored_tensors(self, piece: Piece) -> list[StoredTensor]:
        n, k = piece.shape
        values = StoredTensor(piece.name, ("I8",), (n, k // 2), "pairs of 4-bit numbers")
        return [values, self.stored_scales(piece)]

    def randomise(self, into: Quantised, mean: float, std: float, generator: torch.Generator) -> None:
        into.values.random_(-128, 128, generator=generator)
        into.scales.fill_(std / _INT4_STD)

    def gemm(self, kernels: Kernels) -> Gemm:
        return partial(kernels.unfused, dequantised_gemm)  # only the experts' grouped GEMM has a kernel
