"""The routed experts of `quant_method: w4afp8`: signed 4-bit integers, two to a byte along K."""

from dataclasses import dataclass

from minisgl.checkpoint.formats.four_bit import FourBitFormat, Part, Unpacked, divided, nibbles
from minisgl.layers.weight_format import FLOAT_TYPES, Piece, Read, StoredTensor


@dataclass(frozen=True)
class SignedInt4(FourBitFormat):
    def stored_tensors(self, piece: Piece) -> list[StoredTensor]:
        n, k = piece.shape
        return [
            StoredTensor(piece.name, ("I8",), (n, k // 2), "pairs of 4-bit numbers"),
            StoredTensor(f"{piece.name}_scale_inv", FLOAT_TYPES, (n, self.group_count(piece)), "scales"),
        ]

    def read_part(self, piece: Piece, part: Part, read: Read) -> Unpacked:
        signed = nibbles(read(piece.name, (part.rows, divided(part.columns, 2))))
        # Flipping the sign bit adds 8, which is the zero of our codes.
        return Unpacked(signed ^ 8, read(f"{piece.name}_scale_inv", (part.rows, part.groups)))
