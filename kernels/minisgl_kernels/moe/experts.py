"""A mixture of experts: choosing a few for each token, and running them."""

import torch
from torch import Tensor

from minisgl_kernels.gemm.epilogue import Epilogue, Gemm
from minisgl_kernels.gemm.invariant import invariant_linear, sigmoid
from minisgl_kernels.gemm.linear import linear
from minisgl_kernels.gemm.quantised import Quantised, dequantise

Stack = Tensor | Quantised  # one projection of all the experts: [experts, N, K]


def route(
    logits: Tensor, per_token: int, renormalise: bool, bias: Tensor | None = None, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Choose each token's best experts (int32) and their weights (float32), both [tokens, per_token].

    The weights are a softmax. With a `bias` they are sigmoids, and the bias counts in the choice alone.
    """
    scores = logits.float().softmax(-1) if bias is None else sigmoid(logits.float())
    choices = (scores if bias is None else scores + bias).topk(per_token).indices
    weights = scores.gather(1, choices)
    return choices.int(), (
        weights / (weights.sum(-1, keepdim=True) + 1e-20) if renormalise else weights
    ) * scale


def run_experts(
    hidden: Tensor, gate_up: Stack, down: Stack, choices: Tensor, weights: Tensor, out: Tensor
) -> None:
    """Add the weighted sum of the chosen experts' SwiGLU outputs to `out` [tokens, hidden].

    `gate_up` is [experts, 2 x width, hidden], with the gate first, and `down` is [experts, hidden, width].
    """
    _one_by_one(linear, hidden, gate_up, down, choices, weights, out)


def invariant_run_experts(
    hidden: Tensor, gate_up: Stack, down: Stack, choices: Tensor, weights: Tensor, out: Tensor
) -> None:
    """The batch-invariant form of `run_experts`."""
    _one_by_one(invariant_linear, hidden, gate_up, down, choices, weights, out)


def _one_by_one(
    gemm: Gemm, hidden: Tensor, gate_up: Stack, down: Stack, choices: Tensor, weights: Tensor, out: Tensor
) -> None:
    total = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in choices.unique().tolist():
        tokens, places = (choices == expert).nonzero(as_tuple=True)
        widened = gemm(hidden[tokens], _one_of(gate_up, expert, hidden.dtype), None, Epilogue(gated=True))
        result = gemm(widened, _one_of(down, expert, hidden.dtype), None, Epilogue())
        total[tokens] += result * weights[tokens, places, None]
    out += total


def _one_of(stack: Stack, expert: int, dtype: torch.dtype) -> Tensor:
    if isinstance(stack, Quantised):
        return dequantise(stack._replace(values=stack.values[expert], scales=stack.scales[expert]), dtype)
    return stack[expert]
