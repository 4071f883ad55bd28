"""A GEMM of many rows and a quantised weight, which is widened once into a bounded workspace for cuBLAS."""

from collections.abc import Callable

import torch
from torch import Tensor

from minisgl_kernels.elementwise.activation_triton import activate_and_multiply
from minisgl_kernels.elementwise.norm_triton import rms_norm
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.four_bit.linear import workspace_rows
from minisgl_kernels.gemm.linear_triton import linear

Widen = Callable[[int, Tensor], Tensor]  # fills and returns a matrix with the weight's rows from this one on


def through_workspace(
    inputs: Tensor, n: int, widen: Widen, bias: Tensor | None, epilogue: Epilogue
) -> Tensor:
    """`linear` for a weight of `n` rows, which are widened in slices if the workspace can't hold them all."""
    workspace = inputs.new_empty(workspace_rows(n, inputs.shape[1]), inputs.shape[1])
    if len(workspace) == n:
        return linear(inputs, widen(0, workspace), bias, epilogue)
    inputs = rms_norm(inputs, *epilogue.norm) if epilogue.norm else inputs
    result = inputs.new_empty(len(inputs), n)
    for first in range(0, n, len(workspace)):
        wide = widen(first, workspace[: n - first])
        torch.mm(inputs, wide.T, out=result[:, first : first + len(wide)])
    return finish(result, bias, epilogue)


def finish(result: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    """Add the bias to what cuBLAS returned, and run the rest of the epilogue."""
    result = result if bias is None else result.add_(bias)
    return epilogue.store(
        activate_and_multiply(result, epilogue.activation) if epilogue.activation else result
    )
