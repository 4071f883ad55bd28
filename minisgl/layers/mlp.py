from torch import Tensor, nn

from minisgl.core.model_spec import ModelSpec
from minisgl.layers.linear import Linear
from minisgl.layers.weights import Placement
from minisgl_kernels.activation import silu_and_multiply


class GatedMLP(nn.Module):
    def __init__(self, name: str, spec: ModelSpec, placement: Placement) -> None:
        super().__init__()
        widening = {f"{name}.gate_proj": spec.mlp_size, f"{name}.up_proj": spec.mlp_size}
        self.gate_up = Linear(widening, spec.hidden_size, spec.mlp_bias, placement)
        self.down = Linear({f"{name}.down_proj": spec.hidden_size}, spec.mlp_size, spec.mlp_bias, placement)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down(silu_and_multiply(self.gate_up(hidden)))
