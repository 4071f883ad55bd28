"""Gives a linear layer room for adapters, whatever its weight's format and shard."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from minisgl.layers.linear import Linear
from minisgl.layers.weights import Runtime
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.lora import SPLIT_BYTES

Factors = tuple[Tensor, Tensor]  # a module's A, [rank, K], and its scaled B, [N, rank]


class LoraGemm:
    """Stands in for a layer's GEMM.

    The projections that the layer fuses each have their own A, so the As are stacked, and the Bs lie on a
    diagonal. Under tensor parallelism, A is sharded as the weight's K is, and B as its N.
    """

    def __init__(self, layer: Linear, runtime: Runtime, count: int, rank: int, tiles: Tensor) -> None:
        self.base, self.kernels, self.rank, self.tiles = layer.gemm, runtime.kernels, rank, tiles
        self.pieces = pieces = layer.weight.pieces
        self.shapes = {piece.module: piece.shape for piece in pieces}
        self.edges = [0, *itertools.accumulate(piece.held_shape[0] for piece in pieces)]
        ranks, k = len(self.shapes) * rank, pieces[0].held_shape[1]
        self.a, self.b = (
            torch.zeros(count, *shape, dtype=runtime.dtype, device=runtime.device)
            for shape in ((ranks, k), (self.edges[-1], ranks))
        )
        row_bytes = k * runtime.dtype.itemsize
        self.scratch_bytes = row_bytes + 4 * ranks * cdiv(row_bytes, SPLIT_BYTES)  # for each token

    def __call__(self, inputs: Tensor, weight: Any, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
        """The adapters read the normed inputs and add before the activation, so neither is fused."""
        norm, activation, out, accumulate = epilogue
        inputs = self.kernels.rms_norm(inputs, *norm) if norm else inputs
        result = self.base(
            inputs, weight, bias, Epilogue() if activation else Epilogue(None, None, out, accumulate)
        )
        self.kernels.add_lora(inputs, self.a, self.b, self.tiles, result)
        return (
            epilogue.store(self.kernels.activate_and_multiply(result, activation)) if activation else result
        )

    def shard(self, factors: Mapping[str, Factors]) -> Factors:
        """An adapter's entries of `a` and `b`, on the host. It may lack any of the modules."""
        stacked, diagonal = (
            torch.zeros(one.shape[1:], dtype=one.dtype, pin_memory=one.is_cuda) for one in (self.a, self.b)
        )
        for piece, (start, end) in zip(self.pieces, itertools.pairwise(self.edges), strict=True):
            if piece.module in factors:
                (a, b), (rows, columns) = factors[piece.module], piece.held
                first = self.rank * list(self.shapes).index(piece.module)
                stacked[first : first + len(a)] = a[:, columns]
                diagonal[start:end, first : first + len(a)] = b[rows] * piece.factor
        return stacked, diagonal
