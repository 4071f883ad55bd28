"""What 4-bit formats have in common. Each only names its tensors, and unpacks a part of a matrix."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minisgl.core.cdiv import cdiv
from minisgl.core.quantisation import Scheme
from minisgl.layers.weight_format import Piece, Read, WeightFormat, fused_shape
from minisgl_kernels.card import Card
from minisgl_kernels.gemm.epilogue import Gemm
from minisgl_kernels.gemm.four_bit import linear as four_bit
from minisgl_kernels.gemm.four_bit.linear import FourBit, Kind
from minisgl_kernels.selection import Kernels

PER_WORD = 8  # codes in an int32
_STEP = 32  # along K, of what the kernels take
_SLICE = 2**23  # how many weights are unpacked at a time
_CODE_STD = {Kind.INT4: 4.6, Kind.NVFP4: 2.9, Kind.MXFP4: 2.9}  # of evenly drawn codes' values


class Part(NamedTuple):
    """A part of a stored matrix. It cuts no word along either axis, but its ends may pass the matrix's."""

    rows: slice
    columns: slice
    groups: slice  # those that the columns touch


class Unpacked(NamedTuple):
    """The numbers of a `Part`, as `minisgl_kernels.gemm.four_bit.linear.fill` takes them."""

    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None  # uint8 [rows, groups]; None means 8
    factors: Tensor | None = None  # a scalar that multiplies NVFP4's scales


def nibbles(packed: Tensor) -> Tensor:
    """Unpack integers of any width along the last axis into 4-bit codes, the lowest bits first."""
    pairs = packed.contiguous().view(-1).view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).view(*packed.shape[:-1], -1)


def divided(codes: slice, per_element: int) -> slice:
    """Find the elements of a packed tensor that hold these codes."""
    return slice(codes.start // per_element, cdiv(codes.stop, per_element))


@dataclass(frozen=True)
class FourBitFormat(WeightFormat[FourBit]):
    scheme: Scheme
    kind: ClassVar[Kind] = Kind.INT4

    def read_part(self, piece: Piece, part: Part, read: Read) -> Unpacked:
        """Unpack a part of a piece. `read` returns tensors on the device, where unpacking is quick."""
        raise NotImplementedError

    def group_size(self, piece: Piece) -> int:
        """How many neighbours along K share a stored scale."""
        return self.scheme.block[1] or cdiv(piece.shape[1], _STEP) * _STEP

    def group_count(self, piece: Piece) -> int:
        return cdiv(piece.shape[1], self.group_size(piece))

    def can_hold(self, pieces: Sequence[Piece]) -> bool:
        return four_bit.takes(self.kind, pieces[0].held_shape[1], self._held_group(pieces[0]))

    def allocate(self, pieces: Sequence[Piece], dtype: torch.dtype, device: torch.device) -> FourBit:
        (n, k), group = fused_shape(pieces), self._held_group(pieces[0])
        return four_bit.allocate(self.kind, n, k, group, device, dtype, not self.scheme.symmetric)

    def nbytes(self, tensors: FourBit) -> int:
        return tensors.nbytes

    def workspace_bytes(self, tensors: FourBit, dtype: torch.dtype, card: Card) -> int:
        return four_bit.workspace_bytes(tensors.n, tensors.k, dtype)

    def split(self, tensors: FourBit, sizes: list[int]) -> Sequence[FourBit]:
        return tensors.split(sizes)

    def load(self, piece: Piece, read: Read, into: FourBit) -> None:
        for rows, place in _row_slices(piece):
            self._fill(piece, rows, piece.held[1].start, read, into.rows(place.start, place.stop))

    def load_as_floats(self, piece: Piece, read: Read, into: Tensor) -> None:
        first, end = piece.held[1].start, piece.held[1].stop
        start, group = first - first % _STEP, min(_STEP, self.group_size(piece))
        width = cdiv(end - start, _STEP) * _STEP
        for rows, place in _row_slices(piece):
            height, has_zeros = rows.stop - rows.start, not self.scheme.symmetric
            around = four_bit.allocate(self.kind, height, width, group, into.device, torch.float32, has_zeros)
            self._fill(piece, rows, start, read, around)
            into[place] = four_bit.dequantise(around, into.dtype)[:, first - start : end - start]

    def randomise(self, into: FourBit, mean: float, std: float, generator: torch.Generator) -> None:
        into.codes.random_(-(2**15), 2**15, generator=generator)
        scale = std / _CODE_STD[self.kind]
        if self.kind is Kind.INT4:
            into.codes.bitwise_or_(0x1111)  # odd codes average 8, so the weights average 0
        if into.zeros is not None:
            into.zeros.fill_(8)
        if into.factors is not None:
            into.factors.fill_(scale)
        into.scales.fill_({Kind.NVFP4: 1, Kind.MXFP4: 127 + round(math.log2(scale))}.get(self.kind, scale))

    def gemm(self, kernels: Kernels) -> Gemm:
        return kernels.four_bit_linear

    def stack(self, tensors: FourBit, experts: int) -> FourBit:
        return tensors.stack(experts)

    def _held_group(self, piece: Piece) -> int:
        """Find the largest group that neither a shard's edge nor a stored group's edge cuts through."""
        return math.gcd(self.group_size(piece), piece.held[1].start, piece.held[1].stop)

    def _fill(self, piece: Piece, rows: slice, first: int, read: Read, into: FourBit) -> None:
        """Fill `into` from some rows of a piece, from the column `first` on. Past K it gets any weights."""
        device, size, end = into.codes.device, self.group_size(piece), first + into.k
        top = rows.start - rows.start % PER_WORD
        part = Part(slice(top, rows.stop), slice(first, end), divided(slice(first, end), size))
        stored = self.read_part(piece, part, lambda *where: read(*where).to(device))
        wanted = slice(rows.start - top, rows.stop - top)
        codes = stored.codes[wanted]
        groups: slice | Tensor = slice(None)
        if codes.shape[1] != into.k:
            codes = F.pad(codes, (0, into.k - codes.shape[1]))
        if into.group != size or end > piece.shape[1]:  # our groups are smaller, and repeat a scale
            columns = torch.arange(first, end, into.group, device=device).clamp(max=piece.shape[1] - 1)
            groups = columns // size - part.groups.start
        zeros = None if stored.zeros is None else stored.zeros[wanted, groups]
        four_bit.fill(into, codes, stored.scales[wanted, groups], zeros, stored.factors)


def _row_slices(piece: Piece) -> Iterator[tuple[slice, slice]]:
    """Cut a shard into slices of rows. Yields each one's place in the whole matrix, and in the shard."""
    (height, width), top = piece.held_shape, piece.held[0].start
    step = max(1, _SLICE // width // PER_WORD) * PER_WORD
    for first in range(0, height, step):
        end = min(first + step, height)
        yield slice(top + first, top + end), slice(first, end)
