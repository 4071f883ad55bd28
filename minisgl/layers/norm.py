from typing import NamedTuple

from torch import Tensor, nn

from minisgl.layers.weight_format import Piece
from minisgl.layers.weights import Runtime
from minisgl_kernels.elementwise.norm import Norm


class Normed(NamedTuple):
    """Hidden states and the norm that is still to be applied to them, so that the next GEMM can fuse it."""

    hidden: Tensor
    norm: Norm


class RMSNorm(nn.Module):
    def __init__(self, name: str, size: int, eps: float, runtime: Runtime, offset: float = 0.0) -> None:
        super().__init__()
        self.weight = runtime.weight(Piece(f"{name}.weight", (size,), offset=offset))
        self.eps = eps

    def forward(self, hidden: Tensor) -> Normed:
        return Normed(hidden, Norm(self.weight, self.eps))
