"""A CPU's GEMM of float32 inputs and a bfloat16 weight. Decoding is bound by reading it, so it stays narrow.

The weight lies in panels: for each input in turn, the weights of a few neighbouring outputs. That is the
order in which the kernel reads them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.linear import linear


class Panels(NamedTuple):
    # [panels, K, lanes, 2]. A pair holds outputs i and i + lanes, so that a 32-bit lane widens to either.
    values: Tensor
    n: int  # the last panel is padded with zeros

    @classmethod
    def of(cls, weight: Tensor) -> "Panels":
        """Packs a bfloat16 [N, K] into panels that are two of this processor's vectors wide."""
        (n, k), lanes = weight.shape, 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
        padded = F.pad(weight, (0, 0, 0, -n % (2 * lanes))) if n % (2 * lanes) else weight
        halves, values = (
            padded.view(-1, 2, lanes, k),
            weight.new_empty(len(padded) // (2 * lanes), k, lanes, 2),
        )
        values[..., 0], values[..., 1] = halves[:, 0].mT, halves[:, 1].mT  # one copy of both is far slower
        return cls(values, n)

    def to_dense(self) -> Tensor:
        return self.values.permute(0, 3, 2, 1).flatten(0, 2)[: self.n].float().contiguous()


def panel_linear(inputs: Tensor, weight: Panels, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    """As `linear`."""
    return linear(inputs, weight.to_dense(), bias, epilogue)
