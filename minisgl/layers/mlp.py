from torch import Tensor, nn

from minisgl.core.model_spec import ModelSpec
from minisgl.layers.linear import ColumnParallelLinear, RowParallelLinear
from minisgl.layers.norm import Normed
from minisgl.layers.weights import Placement


class GatedMLP(nn.Module):
    def __init__(self, name: str, spec: ModelSpec, placement: Placement) -> None:
        super().__init__()
        widening = {f"{name}.gate_proj": spec.mlp_size, f"{name}.up_proj": spec.mlp_size}
        self.gate_up = ColumnParallelLinear(widening, 1, spec.hidden_size, spec.mlp_bias, placement)
        self.down = RowParallelLinear(
            f"{name}.down_proj", spec.mlp_size, spec.hidden_size, spec.mlp_bias, placement
        )

    def forward(self, inputs: Normed, residual: Tensor) -> Tensor:
        return self.down(self.gate_up(inputs, gated=True), residual)
