import torch
from torch import Tensor

from minisgl_kernels.elementwise.activation import Activation, invariant_activate_and_multiply

GELU = Activation("gelu_tanh")


def gelu_gate(gates: Tensor, values: Tensor) -> Tensor:
    """Replace `gates` [tokens, width] by their GELU times `values`, which is a slice of wider rows."""
    return gates.copy_(invariant_activate_and_multiply(torch.cat([gates, values], 1), GELU))
