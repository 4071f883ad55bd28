"""4-bit floats: two e2m1 codes to a byte along K, and a scale of one byte for each group of them."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from minisgl.checkpoint.formats.four_bit import FourBitFormat, Part, Unpacked, divided, nibbles
from minisgl.core.cdiv import cdiv
from minisgl.layers.weight_format import FLOAT_TYPES, Piece, Read, StoredTensor
from minisgl_kernels.gemm.four_bit.linear import Kind


@dataclass(frozen=True)
class Fp4(FourBitFormat):
    scale_dtype: ClassVar[str]
    codes_suffix: ClassVar[str] = "_packed"

    def stored_tensors(self, piece: Piece) -> list[StoredTensor]:
        n, k = piece.shape
        return [
            StoredTensor(piece.name + self.codes_suffix, ("U8",), (n, cdiv(k, 2)), "pairs of 4-bit floats"),
            StoredTensor(
                f"{piece.name}_scale",
                (self.scale_dtype,),
                (n, self.group_count(piece)),
                f"{self.scale_dtype} scales",
            ),
        ]

    def read_part(self, piece: Piece, part: Part, read: Read) -> Unpacked:
        codes = read(piece.name + self.codes_suffix, (part.rows, divided(part.columns, 2)))
        scales = read(f"{piece.name}_scale", (part.rows, part.groups))
        return Unpacked(nibbles(codes), scales, factors=self.read_factor(piece, read))

    def read_factor(self, piece: Piece, read: Read) -> Tensor | None:
        """Read the number that multiplies all of a piece's scales."""
        return None


@dataclass(frozen=True)
class PackedMxfp4(Fp4):
    """MXFP4 of compressed-tensors or gpt-oss. A scale is a power of two, stored as its exponent plus 127."""

    kind, scale_dtype = Kind.MXFP4, "U8"


@dataclass(frozen=True)
class PackedNvfp4(Fp4):
    """compressed-tensors' NVFP4. Scales are FP8, and are divided by the matrix's global scale."""

    kind, scale_dtype = Kind.NVFP4, "F8_E4M3"
    global_suffix: ClassVar[str] = "_global_scale"

    def stored_tensors(self, piece: Piece) -> list[StoredTensor]:
        global_scale = StoredTensor(piece.name + self.global_suffix, FLOAT_TYPES, (), "one scale")
        return [*super().stored_tensors(piece), global_scale]

    def read_factor(self, piece: Piece, read: Read) -> Tensor:
        return 1 / read(piece.name + self.global_suffix).float()


@dataclass(frozen=True)
class ModelOptNvfp4(PackedNvfp4):
    """ModelOpt's NVFP4, whose global scale multiplies."""

    codes_suffix, global_suffix = "", "_scale_2"

    def read_factor(self, piece: Piece, read: Read) -> Tensor:
        return read(piece.name + self.global_suffix).float()
