"""FP8: e4m3 matrices, with a scale for each block, for each output channel, or for the whole tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from minisgl.core.cdiv import cdiv
from minisgl.core.quantisation import BY_CHANNEL, BY_TENSOR, WHOLE
from minisgl.layers.weight_format import (
    FLOAT_TYPES,
    FLOATS,
    Piece,
    Read,
    StoredTensor,
    WeightFormat,
    fused_shape,
)
from minisgl_kernels.card import Card
from minisgl_kernels.gemm.epilogue import Gemm
from minisgl_kernels.gemm.four_bit.linear import workspace_bytes
from minisgl_kernels.gemm.quantised import FP8, SMALLEST_KERNEL_GROUP, Quantised, dequantise, quantise
from minisgl_kernels.selection import Kernels


@dataclass(frozen=True)
class BlockFp8(WeightFormat[Quantised]):
    block: tuple[int, int]  # how many numbers share a scale, along N and along K
    scale_suffix: str = "_scale_inv"  # of the scales' name; they multiply, whatever it is

    def stored_tensors(self, piece: Piece) -> list[StoredTensor]:
        shape = {BY_TENSOR: (), BY_CHANNEL: piece.shape[:1]}.get(self.block, self._block_counts(piece))
        return [
            StoredTensor(piece.name, ("F8_E4M3",), piece.shape, "FP8"),
            StoredTensor(piece.name + self.scale_suffix, (*FLOAT_TYPES, "F8_E8M0"), shape, "scales"),
        ]

    def can_hold(self, pieces: Sequence[Piece]) -> bool:
        return self._shard_block(pieces)[1] % SMALLEST_KERNEL_GROUP == 0

    def allocate(self, pieces: Sequence[Piece], dtype: torch.dtype, device: torch.device) -> Quantised:
        (n, k), (group_n, group_k) = fused_shape(pieces), self._shard_block(pieces)
        values = torch.empty(n, k, dtype=FP8, device=device)
        scales = torch.empty(n // group_n, k // group_k, dtype=torch.float32, device=device)
        return Quantised(values, scales, group_n, group_k)

    def nbytes(self, tensors: Quantised) -> int:
        return tensors.values.nbytes + tensors.scales.nbytes

    def split(self, tensors: Quantised, sizes: list[int]) -> Sequence[Quantised]:
        scales = tensors.scales.split([size // tensors.group_n for size in sizes])
        return [
            Quantised(*pair, *tensors[2:]) for pair in zip(tensors.values.split(sizes), scales, strict=True)
        ]

    def read_blocks(self, piece: Piece, rows: slice, read: Read, device: torch.device) -> Quantised:
        """Read some rows of a piece, which begin and end with a block."""
        height, width = self._stored_block(piece)
        scales = read(piece.name + self.scale_suffix).reshape(self._block_counts(piece))
        blocks = slice(rows.start // height, cdiv(rows.stop, height))
        return Quantised(read(piece.name)[rows], scales[blocks].float(), height, width)

    def load(self, piece: Piece, read: Read, into: Quantised) -> None:
        stored, n, k = self._read_around(piece, read, into.values.device)
        into.values.copy_(stored.values[n, k])
        # Where a shard cuts through the stored blocks, ours are smaller, and repeat a scale.
        blocks_n = torch.arange(n.start, n.stop, into.group_n) // stored.group_n
        blocks_k = torch.arange(k.start, k.stop, into.group_k) // stored.group_k
        into.scales.copy_(stored.scales[blocks_n][:, blocks_k])

    def load_as_floats(self, piece: Piece, read: Read, into: Tensor) -> None:
        stored, n, k = self._read_around(piece, read, into.device)
        into.copy_(dequantise(stored, into.dtype)[n, k])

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

    def stack(self, tensors: Quantised, experts: int) -> Quantised:
        return tensors.unflatten(0, (experts, -1))

    def _stored_block(self, piece: Piece) -> tuple[int, int]:
        """The block's size in numbers, with `WHOLE` spelled out."""
        return self.block[0] or piece.shape[0], self.block[1] or piece.shape[1]

    def _block_counts(self, piece: Piece) -> tuple[int, ...]:
        return tuple(map(cdiv, piece.shape, self._stored_block(piece)))

    def _read_around(self, piece: Piece, read: Read, device: torch.device) -> tuple[Quantised, slice, slice]:
        """Read the rows of blocks that this rank's shard touches. Also returns its place among them."""
        (n, k), height = piece.held, self._stored_block(piece)[0]
        first, last = n.start - n.start % height, cdiv(n.stop, height) * height
        return (
            self.read_blocks(piece, slice(first, last), read, device),
            slice(n.start - first, n.stop - first),
            k,
        )

    def _shard_block(self, pieces: Sequence[Piece]) -> list[int]:
        """Find the largest block that neither a shard's edge nor a stored block's edge cuts through.

        A whole matrix's scale is repeated for each output, so that fused pieces keep their own.
        """
        whole = 1, pieces[0].held_shape[1]
        return [
            math.gcd(
                size, *(edge for piece in pieces for edge in (piece.held[axis].start, piece.held[axis].stop))
            )
            if size != WHOLE
            else whole[axis]
            for axis, size in enumerate(self.block)
        ]


@dataclass(frozen=True)
class OnlineFp8(BlockFp8):
    """For `--quantization fp8`: the checkpoint has floats, which are quantised as they load."""

    def stored_tensors(self, piece: Piece) -> list[StoredTensor]:
        return FLOATS.stored_tensors(piece)

    def read_blocks(self, piece: Piece, rows: slice, read: Read, device: torch.device) -> Quantised:
        # Before they are sharded, so that the blocks don't depend on the number of ranks.
        return quantise(read(piece.name)[rows].to(device), *self.block)
