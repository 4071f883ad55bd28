"""What a weight format must offer, and the simplest one: plain floats."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from minisgl_kernels.card import Card
from minisgl_kernels.gemm.epilogue import Gemm
from minisgl_kernels.selection import Kernels

FLOAT_TYPES = ("F16", "BF16", "F32", "F64")

Read = Callable[..., Tensor]  # reads a checkpoint's tensor by its name: whole, or a tuple of slices of it
Tensors = TypeVar("Tensors")  # a weight in memory: one tensor, or several, such as values and scales


@dataclass(frozen=True)
class Piece:
    """A weight of the checkpoint, such as `q_proj.weight`, and this rank's `shard` of it along `axis`."""

    name: str
    shape: tuple[int, ...]  # of the whole, as floats; a matrix is [N outputs, K inputs]
    shard: range | None = None
    axis: int = 0
    quantisable: bool = False
    offset: float = 0.0  # added to the stored floats, as where a norm multiplies by 1 + weight
    factor: float = 1.0  # multiplies them

    @cached_property
    def held(self) -> tuple[slice, ...]:
        """The slices that select this rank's shard."""
        return tuple(
            slice(self.shard.start, self.shard.stop)
            if self.shard is not None and axis == self.axis
            else slice(0, size)
            for axis, size in enumerate(self.shape)
        )

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def held_shape(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.held)


def fused_shape(pieces: Sequence[Piece]) -> tuple[int, ...]:
    """The shape of this rank's shards, concatenated along the first axis."""
    return sum(piece.held_shape[0] for piece in pieces), *pieces[0].held_shape[1:]


class StoredTensor(NamedTuple):
    """A tensor that the checkpoint must have."""

    name: str
    dtypes: tuple[str, ...]  # any of these, as safetensors spells them
    shape: tuple[int, ...]
    described: str  # for the error, if it is something else
    optional: bool = False
    accepts: Callable[[Tensor], bool] | None = None  # tests its values, where only some are supported


class WeightFormat(Protocol[Tensors]):
    """How weights are stored, sharded, held in memory and multiplied. It is an immutable value."""

    def stored_tensors(self, piece: Piece) -> list[StoredTensor]:
        """List the checkpoint's tensors that make up a piece. The first tells this format from others."""

    def can_hold(self, pieces: Sequence[Piece]) -> bool:
        """Whether the kernels can take these shards. If not, they are held as floats."""
        return True

    def allocate(self, pieces: Sequence[Piece], dtype: torch.dtype, device: torch.device) -> Tensors:
        """Make room for the pieces' shards, concatenated along N. `dtype` is that of the activations."""

    def nbytes(self, tensors: Tensors) -> int:
        """Count the memory that a weight takes."""

    def scratch_bytes(self, tensors: Tensors) -> int:
        """Count the memory that the GEMM needs for each token, if it converts its inputs."""
        return 0

    def workspace_bytes(self, tensors: Tensors, dtype: torch.dtype, card: Card) -> int:
        """Count the memory that the GEMM needs however many tokens it has, if it widens the weight."""
        return 0

    def split(self, tensors: Tensors, sizes: list[int]) -> Sequence[Tensors]:
        """Cut a weight along N into views, one for each piece."""

    def load(self, piece: Piece, read: Read, into: Tensors) -> None:
        """Copy this rank's shard from the checkpoint, in place."""

    def load_as_floats(self, piece: Piece, read: Read, into: Tensor) -> None:
        """Dequantise this rank's shard from the checkpoint, in place."""

    def randomise(self, into: Tensors, mean: float, std: float, generator: torch.Generator) -> None:
        """Fill with dummy values, in place."""

    def repack(self, tensors: Tensors) -> Tensors:
        """Rearrange a loaded weight for its GEMM. On a GPU it must stay in place, for the graphs' sake."""
        return tensors

    def unpack(self, tensors: Tensors) -> Tensors:
        """Return to the layout before `repack`, so that the whole weight can be written again."""
        return tensors

    def gemm(self, kernels: Kernels) -> Gemm:
        """Choose the GEMM. One that fuses no epilogue goes through `kernels.unfused`."""

    def stack(self, tensors: Tensors, experts: int) -> Any:
        """View [experts x N, K] as the [experts, N, K] that `kernels.run_experts` takes."""


@dataclass(frozen=True)
class Floats(WeightFormat[Tensor]):
    """Unquantised weights, in one tensor."""

    def stored_tensors(self, piece: Piece) -> list[StoredTensor]:
        return [StoredTensor(piece.name, FLOAT_TYPES, piece.shape, "floats")]

    def allocate(self, pieces: Sequence[Piece], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(fused_shape(pieces), dtype=dtype, device=device)

    def nbytes(self, tensors: Tensor) -> int:
        return tensors.nbytes

    def split(self, tensors: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        return tensors.split(sizes)

    def load(self, piece: Piece, read: Read, into: Tensor) -> None:
        into.copy_(read(piece.name, piece.held))
        if piece.offset:
            into.add_(piece.offset)
        if piece.factor != 1:
            into.mul_(piece.factor)

    load_as_floats = load

    def randomise(self, into: Tensor, mean: float, std: float, generator: torch.Generator) -> None:
        into.normal_(mean, std, generator=generator)

    def gemm(self, kernels: Kernels) -> Gemm:
        return kernels.linear

    def stack(self, tensors: Tensor, experts: int) -> Tensor:
        return tensors.unflatten(0, (experts, -1))


FLOATS = Floats()
