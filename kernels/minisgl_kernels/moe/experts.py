"""Running the experts that each token chose."""

import torch
from torch import Tensor

from minisgl_kernels.elementwise.activation import SILU, Activation
from minisgl_kernels.elementwise.norm import Norm, rms_norm
from minisgl_kernels.gemm.epilogue import Epilogue, Gemm
from minisgl_kernels.gemm.four_bit import linear as four_bit
from minisgl_kernels.gemm.four_bit.linear import FourBit
from minisgl_kernels.gemm.invariant import invariant_linear
from minisgl_kernels.gemm.linear import linear
from minisgl_kernels.gemm.quantised import Quantised, dequantise

Stack = Tensor | Quantised | FourBit  # one projection of all the experts: [experts, N, K]
Biases = tuple[Tensor | None, Tensor | None]  # of `gate_up` and of `down`, each [experts x N]


def run_experts(
    hidden: Tensor,
    gate_up: Stack,
    down: Stack,
    choices: Tensor,
    weights: Tensor,
    out: Tensor,
    norm: Norm | None = None,
    accumulate: bool = True,
    activation: Activation = SILU,
    biases: Biases = (None, None),
) -> None:
    """Add the weighted sum of the chosen experts' outputs to `out` [tokens, hidden], or overwrite it.

    `gate_up` is [experts, 2 x width, hidden], with the gate first, and `down` is [experts, hidden, width].
    `norm` is applied to `hidden` first, which may be `out` itself. Given more than one token and FP8 weights
    that fill blocks of 128 x 128, the Triton twin rounds each GEMM's inputs to FP8 too, if the card has FP8.
    """
    hidden = rms_norm(hidden, *norm) if norm else hidden
    total = _one_by_one(linear, hidden, gate_up, down, choices, weights, activation, biases)
    Epilogue(out=out, accumulate=accumulate).store(total)


def invariant_run_experts(
    hidden: Tensor,
    gate_up: Stack,
    down: Stack,
    choices: Tensor,
    weights: Tensor,
    out: Tensor,
    norm: Norm | None = None,
    accumulate: bool = True,
    activation: Activation = SILU,
    biases: Biases = (None, None),
) -> None:
    """The batch-invariant form of `run_experts`. It never rounds inputs to FP8."""
    hidden = rms_norm(hidden, *norm) if norm else hidden
    total = _one_by_one(invariant_linear, hidden, gate_up, down, choices, weights, activation, biases)
    Epilogue(out=out, accumulate=accumulate).store(total)


def values_of(stack: Stack) -> Tensor:
    """A stack's numbers as they are stored, without any scales."""
    if isinstance(stack, FourBit):
        return stack.codes
    return stack.values if isinstance(stack, Quantised) else stack


def _one_by_one(
    gemm: Gemm,
    hidden: Tensor,
    gate_up: Stack,
    down: Stack,
    choices: Tensor,
    weights: Tensor,
    activation: Activation,
    biases: Biases,
) -> Tensor:
    total, experts = torch.zeros_like(hidden, dtype=torch.float32), len(values_of(gate_up))
    for expert in choices.unique().tolist():
        tokens, places = (choices == expert).nonzero(as_tuple=True)
        first, second = (None if bias is None else bias.view(experts, -1)[expert] for bias in biases)
        widened = gemm(
            hidden[tokens], _one_of(gate_up, expert, hidden.dtype), first, Epilogue(None, activation)
        )
        result = gemm(widened, _one_of(down, expert, hidden.dtype), second, Epilogue())
        total[tokens] += result * weights[tokens, places, None]
    return total


def _one_of(stack: Stack, expert: int, dtype: torch.dtype) -> Tensor:
    if isinstance(stack, FourBit):
        return four_bit.dequantise(stack.expert(expert), dtype)
    if isinstance(stack, Quantised):
        return dequantise(stack._replace(values=stack.values[expert], scales=stack.scales[expert]), dtype)
    return stack[expert]
