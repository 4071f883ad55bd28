"""How a parameter declares where it comes from."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Piece:
    """One tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]


class Weight(nn.Parameter):
    """Its pieces lie one after another along the first axis, so that one product serves them all."""

    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class Placement:
    """Where a model is built. On the meta device it has all its sizes, and takes no memory."""

    device: torch.device
    dtype: torch.dtype

    def weight(self, *pieces: Piece) -> Weight:
        shape = (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:])
        weight = Weight(torch.empty(shape, dtype=self.dtype, device=self.device), requires_grad=False)
        weight.pieces = pieces
        return weight


def pieces_of(model: nn.Module) -> Iterator[tuple[Piece, Tensor]]:
    """Each checkpoint tensor that the model needs, and the memory that it goes into."""
    for weight in model.parameters():
        assert isinstance(weight, Weight)
        yield from zip(
            weight.pieces, weight.data.split([piece.shape[0] for piece in weight.pieces]), strict=True
        )
