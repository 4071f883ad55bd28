"""How a parameter declares where it comes from."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from minisgl.distributed.group import Group


@dataclass(frozen=True)
class Piece:
    """One tensor of the checkpoint, of which this rank may hold only the `share` along `axis`."""

    name: str
    shape: tuple[int, ...]
    share: range | None = None
    axis: int = 0

    @property
    def held(self) -> tuple[slice, ...]:
        """The index of this rank's part."""
        return tuple(
            slice(self.share.start, self.share.stop)
            if self.share is not None and axis == self.axis
            else slice(0, size)
            for axis, size in enumerate(self.shape)
        )

    @property
    def held_shape(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.held)


class Weight(nn.Parameter):
    """Its pieces lie one after another along the first axis, so that one product serves them all."""

    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class Placement:
    """Where and how a model is built. On the meta device it has all its sizes, and takes no memory."""

    device: torch.device
    dtype: torch.dtype
    group: Group = field(default_factory=Group)
    fused_moe: bool = False

    def weight(self, *pieces: Piece) -> Weight:
        shape = (sum(piece.held_shape[0] for piece in pieces), *pieces[0].held_shape[1:])
        weight = Weight(torch.empty(shape, dtype=self.dtype, device=self.device), requires_grad=False)
        weight.pieces = pieces
        return weight


def pieces_of(model: nn.Module) -> Iterator[tuple[Piece, Tensor]]:
    """Each checkpoint tensor that the model needs, and the memory that this rank's part goes into."""
    for weight in model.parameters():
        assert isinstance(weight, Weight)
        yield from zip(
            weight.pieces, weight.data.split([piece.held_shape[0] for piece in weight.pieces]), strict=True
        )
