"""GPTQ: 4-bit integers stored as [K, N], with codes packed along K and zero points along N."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from minisgl.checkpoint.formats.four_bit import PER_WORD, FourBitFormat, Part, Unpacked, divided, nibbles
from minisgl.core.cdiv import cdiv
from minisgl.layers.weight_format import FLOAT_TYPES, Piece, Read, StoredTensor


@dataclass(frozen=True)
class Gptq(FourBitFormat):
    zero_offset: int = 0  # version 1 stores each zero point less 1, and so 0 as 15

    def stored_tensors(self, piece: Piece) -> list[StoredTensor]:
        (n, k), groups, module = piece.shape, self.group_count(piece), piece.module
        zeros = StoredTensor(f"{module}.qzeros", ("I32",), (groups, cdiv(n, PER_WORD)), "zero points")
        if self.scheme.symmetric:  # we hold none, so they must be what symmetry implies
            described = (
                f"symmetric zero points, which this checkpoint_format stores as {8 - self.zero_offset}"
            )
            zeros = zeros._replace(described=described, accepts=self._are_symmetric)
        in_order = partial(_in_order, self.group_size(piece))
        return [
            StoredTensor(f"{module}.qweight", ("I32",), (cdiv(k, PER_WORD), n), "GPTQ's codes"),
            zeros,
            StoredTensor(f"{module}.scales", FLOAT_TYPES, (groups, n), "scales"),
            StoredTensor(f"{module}.g_idx", ("I32", "I64"), (k,), "groups without act order", True, in_order),
        ]

    def read_part(self, piece: Piece, part: Part, read: Read) -> Unpacked:
        words = read(f"{piece.module}.qweight", (divided(part.columns, PER_WORD), part.rows))
        stored = Unpacked(nibbles(words.T), read(f"{piece.module}.scales", (part.groups, part.rows)).T)
        if self.scheme.symmetric:
            return stored
        zeros = read(f"{piece.module}.qzeros", (part.groups, divided(part.rows, PER_WORD)))
        return stored._replace(zeros=(nibbles(zeros).T + self.zero_offset) % 16)

    def _are_symmetric(self, zeros: Tensor) -> bool:
        return bool((zeros.view(torch.uint8) == 0x11 * (8 - self.zero_offset)).all())


def _in_order(group_size: int, groups: Tensor) -> bool:
    return bool((groups == torch.arange(len(groups)) // group_size).all())
