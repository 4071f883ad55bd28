"""A mixture of experts, in place of a block's MLP."""

import torch
from torch import Tensor, nn

from minisgl.core.model_spec import Experts
from minisgl.layers.mlp import GatedMLP
from minisgl.layers.norm import Normed
from minisgl.layers.weight_format import Piece
from minisgl.layers.weights import Runtime
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.invariant import sigmoid


class MixtureOfExperts(nn.Module):
    """Every rank routes every token, and holds a shard of each expert's width."""

    def __init__(self, name: str, hidden_size: int, experts: Experts, runtime: Runtime) -> None:
        super().__init__()
        self.experts, self.group, self.kernels = experts, runtime.group, runtime.kernels
        names = [f"{name}.experts.{index}" for index in range(experts.count)]
        shard = self.group.shard(experts.mlp_size)
        # Biased sigmoids lie so close together that 16 bits would change the choice.
        exact = torch.float32 if experts.sigmoid else None
        self.router = runtime.weight(Piece(f"{name}.gate.weight", (experts.count, hidden_size)), dtype=exact)
        bias = Piece(f"{name}.gate.e_score_correction_bias", (experts.count,))
        self.choice_bias = runtime.weight(bias, dtype=exact) if experts.sigmoid else None
        self.gate_up = runtime.expert_matrix(
            *(
                Piece(f"{expert}.{half}_proj.weight", (experts.mlp_size, hidden_size), shard)
                for expert in names
                for half in ("gate", "up")
            )
        )
        self.down = runtime.expert_matrix(
            *(
                Piece(f"{expert}.down_proj.weight", (hidden_size, experts.mlp_size), shard, 1)
                for expert in names
            )
        )
        # For each token: a gated MLP and an output for each of its experts, the normed and float32 copies of
        # its state, and the router's scores.
        per_expert = 3 * len(shard) + hidden_size
        width = experts.per_token * per_expert + 3 * hidden_size + 3 * experts.count
        self.activation_bytes = width * runtime.dtype.itemsize
        self.shared = None
        if experts.shared_size:
            shared = f"{name}.shared_expert" if experts.shared_gate else f"{name}.shared_experts"
            self.shared = GatedMLP(shared, hidden_size, experts.shared_size, False, runtime)
        gate = Piece(f"{name}.shared_expert_gate.weight", (1, hidden_size))
        self.shared_gate = runtime.weight(gate) if experts.shared_gate else None

    def forward(self, inputs: Normed, residual: Tensor) -> Tensor:
        """Add the experts' outputs to `residual` [tokens, hidden], in place."""
        kernels, experts = self.kernels, self.experts
        hidden = kernels.rms_norm(inputs.hidden, *inputs.norm)
        logits = hidden.new_empty(len(hidden), experts.count, dtype=torch.float32)
        kernels.linear(hidden.to(self.router.dtype), self.router, None, Epilogue(out=logits))
        choices, weights = kernels.route(
            logits, experts.per_token, experts.renormalise, self.choice_bias, experts.scale
        )
        gate_up, down = (one.format.stack(one.tensors, experts.count) for one in (self.gate_up, self.down))
        if self.shared:
            widened = self.shared.gate_up.multiply(hidden, Epilogue(gated=True))
            if self.shared_gate is not None:
                widened *= sigmoid(kernels.linear(hidden, self.shared_gate, None, Epilogue()).float())
            self.shared.down.partial_sum(widened, residual)
        elif self.group.rank:
            residual.zero_()  # so that the all-reduce has it once
        kernels.run_experts(hidden, gate_up, down, choices, weights, residual)
        return self.group.all_reduce(residual)
