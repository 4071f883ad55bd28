"""The gate on attention's output."""

from torch import Tensor

from minisgl_kernels.elementwise.activation import sigmoid


def multiply_by_sigmoid(attended: Tensor, gates: Tensor) -> None:
    """Multiply `attended` [tokens, width] in place by the sigmoid of `gates`, a slice of wider rows."""
    attended.mul_(sigmoid(gates.float()))
