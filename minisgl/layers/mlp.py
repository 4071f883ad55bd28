"""A block's dense MLP: down(activation(gate(x)) * up(x))."""

from torch import Tensor, nn

from minisgl.core.model_spec import DenseMLP
from minisgl.layers.linear import ColumnParallelLinear, RowParallelLinear
from minisgl.layers.norm import Normed
from minisgl.layers.weights import Runtime
from minisgl_kernels.elementwise.activation import Activation


class GatedMLP(nn.Module):
    def __init__(self, name: str, hidden_size: int, spec: DenseMLP, runtime: Runtime) -> None:
        super().__init__()
        size, bias, self.activation = spec.size, spec.bias, Activation(spec.activation)
        widening = {f"{name}.gate_proj": size, f"{name}.up_proj": size}
        self.gate_up = ColumnParallelLinear(widening, 1, hidden_size, bias, runtime)
        self.down = RowParallelLinear(f"{name}.down_proj", size, hidden_size, bias, runtime)
        # For each token: the gate, the up-projection and their product.
        self.activation_bytes = 3 * len(runtime.group.shard(size)) * runtime.dtype.itemsize

    def forward(self, inputs: Normed, residual: Tensor | None = None) -> Tensor:
        return self.down(self.gate_up(inputs, self.activation), residual)
