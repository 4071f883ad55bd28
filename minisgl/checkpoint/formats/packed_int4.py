"""compressed-tensors' W4A16: 4-bit integers packed along K, and any zero points packed along N."""

from dataclasses import dataclass

from minisgl.checkpoint.formats.four_bit import PER_WORD, FourBitFormat, Part, Unpacked, divided, nibbles
from minisgl.core.cdiv import cdiv
from minisgl.layers.weight_format import FLOAT_TYPES, Piece, Read, StoredTensor


@dataclass(frozen=True)
class PackedInt4(FourBitFormat):
    def stored_tensors(self, piece: Piece) -> list[StoredTensor]:
        (n, k), groups = piece.shape, self.group_count(piece)
        zeros = StoredTensor(f"{piece.name}_zero_point", ("I32",), (cdiv(n, PER_WORD), groups), "zero points")
        return [
            StoredTensor(f"{piece.name}_packed", ("I32",), (n, cdiv(k, PER_WORD)), "4-bit integers"),
            StoredTensor(f"{piece.name}_scale", FLOAT_TYPES, (n, groups), "scales"),
            StoredTensor(f"{piece.name}_shape", ("I32", "I64"), (2,), "N and K", optional=True),
            *([] if self.scheme.symmetric else [zeros]),
        ]

    def read_part(self, piece: Piece, part: Part, read: Read) -> Unpacked:
        words = read(f"{piece.name}_packed", (part.rows, divided(part.columns, PER_WORD)))
        stored = Unpacked(nibbles(words), read(f"{piece.name}_scale", (part.rows, part.groups)))
        if self.scheme.symmetric:
            return stored
        zeros = read(f"{piece.name}_zero_point", (divided(part.rows, PER_WORD), part.groups))
        return stored._replace(zeros=nibbles(zeros.T).T)
