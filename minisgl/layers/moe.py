import inspect

import torch
from torch import Tensor, nn

from minisgl.core.model_spec import Experts
from minisgl.layers.norm import Normed
from minisgl.layers.weights import Piece, Placement
from minisgl_kernels.experts import route, run_experts
from minisgl_kernels.linear import linear
from minisgl_kernels.norm import rms_norm


class MixtureOfExperts(nn.Module):
    """Every rank routes every token, and holds its share of each expert's width."""

    def __init__(self, name: str, hidden_size: int, experts: Experts, placement: Placement) -> None:
        super().__init__()
        self.experts, self.group = experts, placement.group
        names = [f"{name}.experts.{index}" for index in range(experts.count)]
        share = self.group.share(experts.mlp_size)
        self.router = placement.weight(Piece(f"{name}.gate.weight", (experts.count, hidden_size)))
        self.gate_up = placement.weight(
            *(
                Piece(f"{expert}.{half}_proj.weight", (experts.mlp_size, hidden_size), share)
                for expert in names
                for half in ("gate", "up")
            )
        )
        self.down = placement.weight(
            *(
                Piece(f"{expert}.down_proj.weight", (hidden_size, experts.mlp_size), share, 1)
                for expert in names
            )
        )
        self.route = route if placement.fused_moe else inspect.unwrap(route)
        self.run_experts = run_experts if placement.fused_moe else inspect.unwrap(run_experts)

    def forward(self, inputs: Normed, residual: Tensor) -> Tensor:
        hidden, experts = rms_norm(inputs.hidden, *inputs.norm), self.experts
        logits = linear(
            hidden, self.router, out=hidden.new_empty(len(hidden), experts.count, dtype=torch.float32)
        )
        choices, weights = self.route(logits, experts.per_token, experts.renormalise)
        gate_up, down = (weight.unflatten(0, (experts.count, -1)) for weight in (self.gate_up, self.down))
        if self.group.rank:
            residual.zero_()  # so that the sum has it once
        self.run_experts(hidden, gate_up, down, choices, weights, residual)
        return self.group.sum(residual)
