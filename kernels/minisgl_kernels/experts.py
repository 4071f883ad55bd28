"""A mixture of experts: choosing a few for each token, and running them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from minisgl_kernels.dispatch import with_triton_twin
from minisgl_kernels.quantised import Quantised, dequantise


@with_triton_twin
def route(
    logits: Tensor, per_token: int, renormalise: bool, bias: Tensor | None = None, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Each token's best experts (int32) and their weights (float32), both [tokens, per_token].

    The weights are a softmax. With a `bias` they are sigmoids, and the bias counts in the choice alone.
    """
    scores = logits.float().softmax(-1) if bias is None else logits.float().sigmoid()
    choices = (scores if bias is None else scores + bias).topk(per_token).indices
    weights = scores.gather(1, choices)
    return choices.int(), (
        weights / (weights.sum(-1, keepdim=True) + 1e-20) if renormalise else weights
    ) * scale


@with_triton_twin
def run_experts(
    hidden: Tensor,
    gate_up: Tensor | Quantised,
    down: Tensor | Quantised,
    choices: Tensor,
    weights: Tensor,
    out: Tensor,
) -> None:
    """Add the weighted sum of the chosen experts' SwiGLU outputs to `out`.

    `gate_up` is [experts, 2 x width, hidden], with the gate first, and `down` is [experts, hidden, width].
    """
    total = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in choices.unique().tolist():
        tokens, places = (choices == expert).nonzero(as_tuple=True)
        gate, up = F.linear(hidden[tokens], _one_of(gate_up, expert, hidden.dtype)).chunk(2, dim=-1)
        total[tokens] += (
            F.linear(F.silu(gate) * up, _one_of(down, expert, hidden.dtype)) * weights[tokens, places, None]
        )
    out += total


def _one_of(stack: Tensor | Quantised, expert: int, dtype: torch.dtype) -> Tensor:
    if isinstance(stack, Quantised):
        return dequantise(stack._replace(values=stack.values[expert], scales=stack.scales[expert]), dtype)
    return stack[expert]
