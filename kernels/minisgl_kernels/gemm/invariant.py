"""Batch-invariant GEMMs: a row's bits depend neither on the other rows nor on how many there are."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minisgl_kernels.elementwise.activation import invariant_activate_and_multiply
from minisgl_kernels.gemm.epilogue import BareGemm, Epilogue, unfused

_BLOCK_M = 8


def invariant_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    """The batch-invariant form of `linear`."""
    return invariant_unfused(F.linear, inputs, weight, bias, epilogue)


def invariant_unfused(
    gemm: BareGemm, inputs: Tensor, weight: Any, bias: Tensor | None, epilogue: Epilogue
) -> Tensor:
    """The batch-invariant form of `unfused`.

    Libraries choose their order of sums by the shapes, so `gemm` always gets the same number of rows.
    """
    padded, norm_only = F.pad(inputs, (0, 0, 0, -len(inputs) % _BLOCK_M)), Epilogue(epilogue.norm)
    tiles = [unfused(gemm, tile.clone(), weight, bias, norm_only) for tile in padded.split(_BLOCK_M)]
    result = torch.cat(tiles)[: len(inputs)]
    if epilogue.activation:
        result = invariant_activate_and_multiply(result, epilogue.activation)
    return epilogue.store(result)
