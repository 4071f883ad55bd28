"""A mixture of experts, in place of a block's MLP."""

import torch
from torch import Tensor, nn

from minisgl.core.cdiv import cdiv
from minisgl.core.model_spec import DenseMLP, Experts
from minisgl.layers.mlp import GatedMLP
from minisgl.layers.norm import Normed
from minisgl.layers.weight_format import Piece
from minisgl.layers.weights import Runtime
from minisgl_kernels.elementwise.activation import Activation
from minisgl_kernels.elementwise.norm import Norm
from minisgl_kernels.gemm.epilogue import Epilogue

_ROUTER_ALIGNMENT = 8  # rows; cuBLAS's fast kernels need it
_QUANTISED_STEP = 32  # the kernels take a quantised row in whole groups of so many weights


class MixtureOfExperts(nn.Module):
    """Every rank routes every token, and holds a shard of each expert's width.

    A gated shared expert is routed as one more choice of every token. If it has the others' size and format,
    it is the last expert of their stack, and costs no kernel of its own.
    """

    def __init__(self, name: str, hidden_size: int, experts: Experts, runtime: Runtime) -> None:
        super().__init__()
        self.experts, self.group, self.kernels = experts, runtime.group, runtime.kernels
        self.activation = Activation(experts.activation, experts.activation_limit or torch.inf)
        shard = _shard_of(
            Piece(f"{name}.experts.0.down_proj.weight", (hidden_size, experts.mlp_size)), runtime
        )

        def pieces(expert: str) -> list[Piece]:
            widening = (experts.mlp_size, hidden_size)
            return [
                Piece(f"{expert}.gate_proj.weight", widening, shard),
                Piece(f"{expert}.up_proj.weight", widening, shard),
                Piece(f"{expert}.down_proj.weight", widening[::-1], shard, 1),
            ]

        stack = [pieces(f"{name}.experts.{index}") for index in range(experts.count)]
        shared = f"{name}.shared_expert" if experts.shared_gate else f"{name}.shared_experts"
        stacks_shared = (
            experts.shared_gate
            and experts.shared_size == experts.mlp_size
            and [*map(runtime.quantised_format, stack[0])] == [*map(runtime.quantised_format, pieces(shared))]
        )
        stack += [pieces(shared)] * stacks_shared
        self.stack_size = len(stack)

        # Biased sigmoids lie so close together that 16 bits would change the choice.
        exact = torch.float32 if experts.sigmoid else None
        router = [Piece(f"{name}.gate.weight", (experts.count, hidden_size))]
        if experts.shared_gate:
            router += [Piece(f"{name}.shared_expert_gate.weight", (1, hidden_size))] * _ROUTER_ALIGNMENT
        self.router = runtime.weight(*router, dtype=exact)
        bias = Piece(f"{name}.gate.bias", (experts.count,))
        self.router_bias = runtime.weight(bias, dtype=exact) if experts.bias else None
        bias = Piece(f"{name}.gate.e_score_correction_bias", (experts.count,))
        self.choice_bias = runtime.weight(bias, dtype=exact) if experts.sigmoid else None
        self.gate_up = runtime.expert_matrix(*(piece for expert in stack for piece in expert[:2]))
        self.down = runtime.expert_matrix(*(expert[2] for expert in stack))
        self.gate_up_bias = self.down_bias = None
        if experts.bias:
            self.gate_up_bias = runtime.weight(*map(_bias_of, self.gate_up.pieces))
            if not self.group.rank:  # so that the all-reduce has it once
                self.down_bias = runtime.weight(*map(_bias_of, self.down.pieces))
        # For each token: a gated MLP and an output for each of its experts, the normed and float32 copies of
        # its state, and the router's scores. The fused kernels' FP8 copies are smaller than what they save.
        per_expert = 3 * len(shard) + hidden_size
        width = (experts.per_token + stacks_shared) * per_expert + 3 * hidden_size + 3 * len(self.router)
        self.activation_bytes = width * runtime.dtype.itemsize
        self.shared = None
        if experts.shared_size and not stacks_shared:
            self.shared = GatedMLP(shared, hidden_size, DenseMLP(experts.shared_size), runtime)
            self.activation_bytes += self.shared.activation_bytes

    def forward(self, inputs: Normed, residual: Tensor) -> Tensor:
        """Add the experts' outputs to `residual` [tokens, hidden], in place."""
        # One token's GEMVs fuse the norm, unless a separate shared expert overwrites their input first.
        fuses_norm = len(residual) == 1 and not self.shared and self.router.dtype == residual.dtype
        hidden, norm = inputs if fuses_norm else (self.kernels.rms_norm(inputs.hidden, *inputs.norm), None)
        choices, weights = self.route(hidden, norm)
        if self.shared:
            widened = self.shared.gate_up.multiply(hidden, Epilogue(None, self.activation))
            if self.experts.shared_gate:
                widened *= weights[:, -1:]
                choices, weights = choices[:, :-1].contiguous(), weights[:, :-1].contiguous()
            self.shared.down.partial_sum(widened, residual)
        # Only rank 0 keeps the residual, so that the all-reduce has it once.
        accumulate = self.shared is not None or not self.group.rank
        self.partial_sum(hidden, norm, choices, weights, residual, accumulate)
        return self.group.all_reduce(residual)

    def route(
        self, hidden: Tensor, norm: Norm | None, expert_scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Choose each token's experts and their weights. `norm` is applied to `hidden` first."""
        kernels, experts = self.kernels, self.experts
        logits = hidden.new_empty(len(hidden), len(self.router), dtype=torch.float32)
        kernels.linear(
            hidden.to(self.router.dtype), self.router, self.router_bias, Epilogue(norm, out=logits)
        )
        shared_index = experts.count if experts.shared_gate else None
        return kernels.route(
            *(logits, experts.per_token, experts.renormalise, self.choice_bias, experts.scale, shared_index),
            *(experts.groups, experts.kept_groups, expert_scales),
        )

    def partial_sum(
        self,
        hidden: Tensor,
        norm: Norm | None,
        choices: Tensor,
        weights: Tensor,
        out: Tensor,
        accumulate: bool,
    ) -> None:
        """Write or add this rank's part of the chosen experts' weighted sum to `out`."""
        gate_up, down = (one.format.stack(one.tensors, self.stack_size) for one in (self.gate_up, self.down))
        biases = self.gate_up_bias, self.down_bias
        self.kernels.run_experts(
            hidden, gate_up, down, choices, weights, out, norm, accumulate, self.activation, biases
        )


def _shard_of(down: Piece, runtime: Runtime) -> range:
    """Find this rank's shard of an expert's width. Quantised ones are cut between groups, even if unevenly.

    The first rank gets a largest shard, since a dry run plans for that rank.
    """
    group, (steps, rest) = runtime.group, divmod(down.shape[1], _QUANTISED_STEP)
    if rest or steps < group.size or not runtime.quantised_format(down):
        return group.shard(down.shape[1])
    first, end = (cdiv(steps * rank, group.size) for rank in (group.rank, group.rank + 1))
    return range(first * _QUANTISED_STEP, end * _QUANTISED_STEP)


def _bias_of(matrix: Piece) -> Piece:
    return Piece(f"{matrix.module}.bias", matrix.shape[:1], None if matrix.axis else matrix.shard)
