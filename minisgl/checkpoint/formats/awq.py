"""AWQ: 4-bit integers with zero points, stored as [K, N] and packed along N."""

from dataclasses import dataclass

from torch import Tensor

from minisgl.checkpoint.formats.four_bit import PER_WORD, FourBitFormat, Part, Unpacked, divided, nibbles
from minisgl.core.cdiv import cdiv
from minisgl.layers.weight_format import FLOAT_TYPES, Piece, Read, StoredTensor


@dataclass(frozen=True)
class Awq(FourBitFormat):
    def stored_tensors(self, piece: Piece) -> list[StoredTensor]:
        (n, k), groups = piece.shape, self.group_count(piece)
        return [
            StoredTensor(f"{piece.module}.qweight", ("I32",), (k, cdiv(n, PER_WORD)), "AWQ's codes"),
            StoredTensor(f"{piece.module}.qzeros", ("I32",), (groups, cdiv(n, PER_WORD)), "zero points"),
            StoredTensor(f"{piece.module}.scales", FLOAT_TYPES, (groups, n), "scales"),
        ]

    def read_part(self, piece: Piece, part: Part, read: Read) -> Unpacked:
        words = divided(part.rows, PER_WORD)
        return Unpacked(
            _in_order(read(f"{piece.module}.qweight", (part.columns, words))).T,
            read(f"{piece.module}.scales", (part.groups, part.rows)).T,
            _in_order(read(f"{piece.module}.qzeros", (part.groups, words))).T,
        )


def _in_order(words: Tensor) -> Tensor:
    """Unpack words, each of which holds outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    return nibbles(words).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)
