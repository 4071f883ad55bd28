"""A layer's weights. Each declares the checkpoint's tensors that fill it, and has a format."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from minisgl.distributed.group import Group
from minisgl.layers.weight_format import FLOATS, Floats, Piece, WeightFormat
from minisgl_kernels.gemm.quantised import FP8
from minisgl_kernels.selection import Kernels, choose_kernels


class Weight(nn.Parameter):
    """Floats that a layer reads directly, such as a norm's or a bias."""

    pieces: Sequence[Piece]
    format: WeightFormat[Any] = FLOATS
    tensors: Tensor  # its own memory, under the name that a `Matrix` has for it


class Matrix(nn.Module):
    """The weight of a GEMM, which only its format can read. Its pieces are concatenated along N."""

    def __init__(self, pieces: Sequence[Piece], format: WeightFormat[Any], runtime: "Runtime") -> None:
        super().__init__()
        self.pieces, self.format = pieces, format
        self.tensors = format.allocate(pieces, runtime.dtype, runtime.device)


@dataclass(frozen=True)
class Runtime:
    """The device, dtype, tensor-parallel group and kernels that layers are built with. It allocates weights.

    On the meta device a model has all its sizes, and takes no memory.
    """

    device: torch.device
    dtype: torch.dtype
    group: Group = field(default_factory=Group)
    kernels: Kernels = field(default_factory=choose_kernels)
    fp8_cache: bool = False
    format_of: Callable[[Piece], WeightFormat[Any] | None] | None = None  # None stands for floats
    linear_floats: Floats = FLOATS  # how a linear layer holds floats; a CPU prepacks them
    # How a linear layer holds a quantised format, where that is not as it is stored.
    linear_format: (
        Callable[[WeightFormat[Any], Sequence[Piece], torch.dtype], WeightFormat[Any] | None] | None
    ) = None
    # For an FP8 cache: given a layer's name and its count of KV heads, the checkpoint's scales, if any.
    kv_scales_of: Callable[[str, int], Tensor | None] | None = None

    @property
    def cache_dtype(self) -> torch.dtype:
        return FP8 if self.fp8_cache else self.dtype

    def weight(self, *pieces: Piece, dtype: torch.dtype | None = None) -> Weight:
        """Allocate plain floats, whatever format the checkpoint has them in."""
        if pieces[0].offset:
            dtype = torch.float32  # in 16 bits, adding 1 would round off most of a small weight
        weight = Weight(FLOATS.allocate(pieces, dtype or self.dtype, self.device), False)
        weight.pieces, weight.tensors = pieces, weight.data
        return weight

    def matrix(self, *pieces: Piece, quantisable: bool = True) -> Matrix:
        """Allocate a linear layer's weight."""
        if not quantisable:
            return Matrix(pieces, self.linear_floats, self)
        if (format := self.quantised_format(*pieces)) and self.linear_format:
            format = self.linear_format(format, pieces, self.dtype)
        return Matrix(_quantisable(pieces), format or self.linear_floats, self)

    def expert_matrix(self, *given: Piece) -> Matrix:
        """Allocate one projection of all the experts, for a grouped GEMM."""
        pieces = _quantisable(given)
        return Matrix(pieces, self.quantised_format(*pieces) or FLOATS, self)

    def quantised_format(self, *given: Piece) -> WeightFormat[Any] | None:
        """Find the checkpoint's format, if all pieces have the same and it can hold this rank's shards."""
        pieces = _quantisable(given)
        format, *others = {self.format_of and self.format_of(piece) for piece in pieces}
        return format if format and not others and format.can_hold(pieces) else None


def _quantisable(pieces: Sequence[Piece]) -> list[Piece]:
    return [piece if piece.quantisable else replace(piece, quantisable=True) for piece in pieces]


def residual_bytes(block: nn.Module, copies: int, hidden_size: int, runtime: Runtime) -> int:
    """Activation bytes per token of a block that holds `copies` of the residual stream."""
    scratch = {weight.format.scratch_bytes(weight.tensors) for weight in weights_of(block)}
    copies += runtime.group.size if runtime.group.sums_in_order else 0  # an ordered all-reduce gathers all
    copies += 2 if any(scratch) else 0  # a GEMM that converts its inputs may need a buffer for its output
    return copies * hidden_size * runtime.dtype.itemsize + sum(scratch)


def weights_of(model: nn.Module) -> list[Weight | Matrix]:
    """List a model's weights, layer by layer. One that two layers share comes once."""
    found = (
        [module] if isinstance(module, Matrix) else cast(Iterator[Weight], module.parameters(recurse=False))
        for module in model.modules()
    )
    return list({id(weight): weight for weights in found for weight in weights}.values())


def weight_bytes(model: nn.Module) -> int:
    """Count the memory that a model's weights take on this rank."""
    return sum(weight.format.nbytes(weight.tensors) for weight in weights_of(model))


def pieces_of(model: nn.Module) -> list[Piece]:
    """List the checkpoint's weights that a model needs, each once."""
    return list(dict.fromkeys(piece for weight in weights_of(model) for piece in weight.pieces))


def write_weight(weight: Weight | Matrix, write: Callable[[Piece, WeightFormat[Any], Any], None]) -> None:
    """Call `write` with each piece, the weight's format and the piece's memory. It can be done again."""
    format, sizes = weight.format, [piece.held_shape[0] for piece in weight.pieces]
    tensors = format.unpack(weight.tensors)
    for piece, part in zip(weight.pieces, format.split(tensors, sizes), strict=True):
        write(piece, format, part)
    weight.tensors = format.repack(tensors)
