"""The small steps that a GEMM's kernel can fuse, and a path for a GEMM that fuses none."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from minisgl_kernels.elementwise.activation import Activation, activate_and_multiply
from minisgl_kernels.elementwise.norm import Norm, rms_norm


class Epilogue(NamedTuple):
    """What happens around a GEMM, in this order. Only the norm comes before it."""

    norm: Norm | None = None  # an RMS norm of the inputs
    activation: Activation | None = None  # halves N: the weight holds the gate, then the up projection
    out: Tensor | None = None  # where the result goes; it may be float32
    accumulate: bool = False  # add to `out`, as to a residual, rather than overwrite it

    def store(self, result: Tensor) -> Tensor:
        """Write or add the result to `out`, if there is one."""
        if self.out is None:
            return result
        return self.out.add_(result) if self.accumulate else self.out.copy_(result)


# Inputs [M, K], a weight [N, K] in its format's tensors, and a bias [N] give [M, N].
BareGemm = Callable[[Tensor, Any, Tensor | None], Tensor]
Gemm = Callable[[Tensor, Any, Tensor | None, Epilogue], Tensor]


def unfused(gemm: BareGemm, inputs: Tensor, weight: Any, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    """Run `gemm` and its epilogue as separate PyTorch operations, on any device."""
    result = gemm(rms_norm(inputs, *epilogue.norm) if epilogue.norm else inputs, weight, bias)
    return epilogue.store(
        activate_and_multiply(result, epilogue.activation) if epilogue.activation else result
    )
