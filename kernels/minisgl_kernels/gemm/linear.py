"""The GEMM with a weight of floats."""

import torch.nn.functional as F
from torch import Tensor

from minisgl_kernels.gemm.epilogue import Epilogue, unfused


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    """Multiply `inputs` [M, K] by the transpose of `weight` [N, K], add `bias` [N], and run the epilogue."""
    return unfused(F.linear, inputs, weight, bias, epilogue)
