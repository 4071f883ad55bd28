"""A mixture of experts: choosing a few for each token, and running them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from minisgl_kernels.dispatch import with_triton_twin


@with_triton_twin
def route(logits: Tensor, per_token: int, renormalise: bool) -> tuple[Tensor, Tensor]:
    """Each token's best experts (int32) and their softmax weights (float32), both [tokens, per_token]."""
    weights, choices = logits.float().softmax(-1).topk(per_token)
    return choices.int(), weights / weights.sum(-1, keepdim=True) if renormalise else weights


@with_triton_twin
def run_experts(
    hidden: Tensor, gate_up: Tensor, down: Tensor, choices: Tensor, weights: Tensor, out: Tensor
) -> None:
    """Add the weighted sum of the chosen experts' SwiGLU outputs to `out`.

    `gate_up` is [experts, 2 x width, hidden], with the gate first, and `down` is [experts, hidden, width].
    """
    total = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in choices.unique().tolist():
        tokens, places = (choices == expert).nonzero(as_tuple=True)
        gate, up = F.linear(hidden[tokens], gate_up[expert]).chunk(2, dim=-1)
        total[tokens] += F.linear(F.silu(gate) * up, down[expert]) * weights[tokens, places, None]
    out += total
