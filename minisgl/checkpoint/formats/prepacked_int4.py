"""4-bit integers for a CPU that computes in bfloat16, rearranged as they load for PyTorch's own GEMM."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minisgl.checkpoint.formats.four_bit import FourBitFormat, Part, Unpacked
from minisgl.layers.weight_format import Piece, Read, StoredTensor, WeightFormat, fused_shape
from minisgl_kernels.gemm.epilogue import Gemm
from minisgl_kernels.gemm.four_bit import linear as four_bit
from minisgl_kernels.gemm.four_bit.linear import FourBit, Kind
from minisgl_kernels.selection import Kernels

_ROW_STEP = 16  # the GEMM takes only multiples of it


class _Packed(NamedTuple):
    codes: Tensor  # uint8 [N, K / 2], in an order that depends on the processor
    scales_and_offsets: Tensor  # [K / group, N, 2]; a weight is (code - 8) x scale + offset
    n: int
    k: int
    group: int


@dataclass(frozen=True, kw_only=True)
class PrepackedInt4(FourBitFormat):
    stored: FourBitFormat

    def stored_tensors(self, piece: Piece) -> list[StoredTensor]:
        return self.stored.stored_tensors(piece)

    def read_part(self, piece: Piece, part: Part, read: Read) -> Unpacked:
        return self.stored.read_part(piece, part, read)

    def nbytes(self, tensors: Any) -> int:
        weights: int = tensors.n * tensors.k
        return weights // 2 + 2 * torch.bfloat16.itemsize * weights // int(tensors.group)

    def repack(self, tensors: FourBit) -> Any:
        codes, scales, zeros = four_bit.unpack(tensors)
        offsets = torch.zeros_like(scales) if zeros is None else (8 - zeros.float()) * scales
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int().contiguous(), 1)
        pairs = torch.stack([scales.T, offsets.T], -1).bfloat16().contiguous()
        return _Packed(packed, pairs, tensors.n, tensors.k, tensors.group)

    def unpack(self, tensors: Any) -> FourBit:
        """Make room to load again. PyTorch offers no way to read its layout back."""
        if isinstance(tensors, FourBit):
            return tensors
        has_zeros = not self.scheme.symmetric
        return four_bit.allocate(
            self.kind, tensors.n, tensors.k, tensors.group, "cpu", torch.bfloat16, has_zeros
        )

    def gemm(self, kernels: Kernels) -> Gemm:
        return partial(kernels.unfused, _int4_gemm)


def cpu_format(
    format: WeightFormat[Any], pieces: Sequence[Piece], dtype: torch.dtype
) -> WeightFormat[Any] | None:
    """Choose the quickest way for a CPU to hold a quantised linear layer in at most 16 bits a weight.

    None stands for floats. Any format but PyTorch's own is widened anew for each GEMM, which is slow.
    """
    if dtype == torch.float32:
        return format
    if isinstance(format, FourBitFormat) and format.kind is Kind.INT4:
        fits = dtype == torch.bfloat16 and not fused_shape(pieces)[0] % _ROW_STEP
        return PrepackedInt4(format.scheme, stored=format) if fits else None
    return None


def _int4_gemm(inputs: Tensor, weight: _Packed, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.aten._weight_int4pack_mm_for_cpu(
        inputs.contiguous(), weight.codes, weight.group, weight.scales_and_offsets
    )
    return result if bias is None else result.add_(bias)
