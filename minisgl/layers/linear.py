"""Products with a weight. A column-parallel one feeds a row-parallel one, so a pair needs one sum."""

from torch import Tensor, nn

from minisgl.layers.norm import Normed
from minisgl.layers.weights import Piece, Placement
from minisgl_kernels.linear import linear


class ColumnParallelLinear(nn.Module):
    """One product for several projections of the same input. Each rank makes its share of the outputs."""

    def __init__(
        self, heads: dict[str, int], head_size: int, in_size: int, bias: bool, placement: Placement
    ) -> None:
        """`heads` counts each projection's outputs, in the units that must stay together."""
        super().__init__()
        parts = [(name, n * head_size, placement.group.share(n, head_size)) for name, n in heads.items()]
        self.weight: Tensor = placement.weight(
            *(Piece(f"{name}.weight", (size, in_size), share) for name, size, share in parts)
        )
        biases = [Piece(f"{name}.bias", (size,), share) for name, size, share in parts]
        self.bias = placement.weight(*biases) if bias else None

    def forward(self, inputs: Normed, gated: bool = False) -> Tensor:
        return linear(inputs.hidden, self.weight, self.bias, inputs.norm, gated)


class RowParallelLinear(nn.Module):
    """Each rank takes its share of the inputs, and the ranks' products are added up."""

    def __init__(self, name: str, in_size: int, out_size: int, bias: bool, placement: Placement) -> None:
        super().__init__()
        self.group = group = placement.group
        self.weight: Tensor = placement.weight(
            Piece(f"{name}.weight", (out_size, in_size), group.share(in_size), 1)
        )
        self.bias = placement.weight(Piece(f"{name}.bias", (out_size,))) if bias and not group.rank else None

    def forward(self, inputs: Tensor, residual: Tensor) -> Tensor:
        """Adds to `residual` in place. Only the first rank keeps what was there, so the sum has it once."""
        return self.group.sum(
            linear(inputs, self.weight, self.bias, out=residual, accumulate=not self.group.rank)
        )
