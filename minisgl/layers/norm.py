from torch import Tensor, nn

from minisgl.layers.weights import Piece, Placement
from minisgl_kernels.norm import rms_norm


class RMSNorm(nn.Module):
    def __init__(self, name: str, size: int, eps: float, placement: Placement) -> None:
        super().__init__()
        self.weight = placement.weight(Piece(f"{name}.weight", (size,)))
        self.eps = eps

    def forward(self, hidden: Tensor, update: Tensor | None) -> Tensor:
        return rms_norm(hidden, self.weight, self.eps, update)
