"""Gemma 4's mixture of experts, which runs beside a dense MLP."""

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from minisgl.core.model_spec import DenseMLP, Experts
from minisgl.layers.mlp import GatedMLP
from minisgl.layers.moe import MixtureOfExperts
from minisgl.layers.norm import Normed, RMSNorm
from minisgl.layers.weight_format import Piece
from minisgl.layers.weights import Runtime
from minisgl_kernels.elementwise.norm import Norm
from minisgl_kernels.gemm.epilogue import Epilogue


class DenseAndExperts(nn.Module):
    """The dense MLP, the router and the experts each read the residual stream through a norm of their own."""

    def __init__(self, name: str, hidden_size: int, spec: Experts, eps: float, runtime: Runtime) -> None:
        """`name` is the block's, and `spec.shared_size` the dense MLP's width."""
        super().__init__()
        dense = DenseMLP(spec.shared_size, activation="gelu_tanh")
        self.dense = GatedMLP(f"{name}.mlp", hidden_size, dense, runtime)
        self.experts = MixtureOfExperts(name, hidden_size, replace(spec, shared_size=0), runtime)
        self.experts_norm = RMSNorm(f"{name}.pre_feedforward_layernorm_2", hidden_size, eps, runtime)
        self.router_norm = runtime.weight(
            Piece(f"{name}.router.scale", (hidden_size,), factor=hidden_size**-0.5), dtype=torch.float32
        )
        self.expert_scales = runtime.weight(Piece(f"{name}.router.per_expert_scale", (spec.count,)))
        self.output_norms = runtime.weight(
            *(Piece(f"{name}.post_feedforward_layernorm_{n}.weight", (hidden_size,)) for n in (1, 2))
        )
        self.group = runtime.group
        copies = 3 + (2 * self.group.size if self.group.sums_in_order else 0)
        self.activation_bytes = self.dense.activation_bytes + self.experts.activation_bytes
        self.activation_bytes += copies * hidden_size * runtime.dtype.itemsize

    def forward(self, inputs: Normed) -> Tensor:
        """Return both branches, [2, tokens, hidden], which `output_norms` are yet to be applied to."""
        hidden, dense, experts = inputs.hidden, self.dense, self.experts
        branches = hidden.new_empty(2, *hidden.shape)  # one tensor, so that one all-reduce serves both
        dense.down.multiply(dense.gate_up(inputs, dense.activation), Epilogue(out=branches[0]))
        choices, weights = experts.route(hidden, Norm(self.router_norm, inputs.norm.eps), self.expert_scales)
        experts.partial_sum(
            hidden, self.experts_norm(hidden).norm, choices, weights, branches[1], accumulate=False
        )
        self.group.all_reduce(branches.flatten(0, 1))
        return branches
