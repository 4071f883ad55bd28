"""FP8: e4m3 matrices, with a scale for each block, for each output channel, or for the whole tensor."""

from dataclasses import dataclass

import torch

from minisgl.checkpoint.formats.block_scaled import BlockScaled
from minisgl.layers.weight_format import FLOATS, Piece, Read, StoredTensor
from minisgl_kernels.card import Card
from minisgl_kernels.gemm.epilogue import Gemm
from minisgl_kernels.gemm.four_bit import workspace_bytes
from minisgl_kernels.gemm.quantised import Quantised, quantise
from minisgl_kernels.selection import Kernels


@dataclass(frozen=True)
class BlockFp8(BlockScaled):
    def stored_tensors(self, piece: Piece) -> list[StoredTensor]:
        return [StoredTensor(piece.name, ("F8_E4M3",), piece.shape, "FP8"), self.stored_scales(piece)]

    def randomise(self, into: Quantised, mean: float, std: float, generator: torch.Generator) -> None:
        into.values.copy_(torch.randn(into.values.shape, generator=generator, device=generator.device))
        into.scales.fill_(std)

    def scratch_bytes(self, tensors: Quantised) -> int:
        return tensors.values.shape[1]  # a token's inputs, in FP8

    def workspace_bytes(self, tensors: Quantised, dtype: torch.dtype, card: Card) -> int:
        n, k = tensors.values.shape
        return 0 if card.has_fp8 else workspace_bytes(n, k, dtype)

    def gemm(self, kernels: Kernels) -> Gemm:
        return kernels.fp8_linear


@dataclass(frozen=True)
class OnlineFp8(BlockFp8):
    """For `--quantization fp8`: the checkpoint has floats, which are quantised as they load."""

    def stored_tensors(self, piece: Piece) -> list[StoredTensor]:
        return FLOATS.stored_tensors(piece)

    def read_blocks(self, piece: Piece, rows: slice, read: Read, device: torch.device) -> Quantised:
        # Before they are sharded, so that the blocks don't depend on the number of ranks.
        return quantise(read(piece.name)[rows].to(device), *self.block)
