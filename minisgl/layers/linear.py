import torch.nn.functional as F
from torch import Tensor, nn

from minisgl.layers.weights import Piece, Placement


class Linear(nn.Module):
    """One product for all the checkpoint's projections in `outputs` (name: width) of the same input."""

    def __init__(self, outputs: dict[str, int], in_size: int, bias: bool, placement: Placement) -> None:
        super().__init__()
        self.weight = placement.weight(
            *(Piece(f"{name}.weight", (n, in_size)) for name, n in outputs.items())
        )
        biases = [Piece(f"{name}.bias", (n,)) for name, n in outputs.items()]
        self.bias = placement.weight(*biases) if bias else None

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight, self.bias)
