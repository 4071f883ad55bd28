"""The activations of a gated MLP. Each is gate x sigmoid(f(gate)) x up, for an f of its own."""

import math
from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

GELU_SLOPE, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715  # (1 + tanh(u)) / 2 is sigmoid(2u)
CLAMPED_SLOPE = 1.702


@dataclass(frozen=True)
class Activation:
    """How the gate and the up projection combine. Triton's kernels take it as a constant.

    gpt-oss's `clamped_swiglu` caps the gate at `limit`, clamps up to +-`limit`, and then adds 1 to up.
    """

    name: Literal["silu", "gelu_tanh", "clamped_swiglu"]
    limit: float = math.inf


SILU = Activation("silu")


def activate_and_multiply(gate_up: Tensor, activation: Activation) -> Tensor:
    """Halve rows that hold the gate and then the up projection."""
    gate, up = gate_up.chunk(2, dim=-1)
    if activation.name == "silu":
        return F.silu(gate).mul_(up)
    if activation.name == "gelu_tanh":
        return F.gelu(gate, approximate="tanh").mul_(up)
    return invariant_activate_and_multiply(gate_up, activation)


def invariant_activate_and_multiply(gate_up: Tensor, activation: Activation) -> Tensor:
    """The batch-invariant form of `activate_and_multiply`, in float32."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    logit = gate
    if activation.name == "gelu_tanh":
        logit = GELU_SLOPE * gate * (1 + GELU_CUBIC * gate * gate)
    elif activation.name == "clamped_swiglu":
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit) + 1
        logit = CLAMPED_SLOPE * gate
    return (gate * sigmoid(logit) * up).to(gate_up.dtype)


def sigmoid(numbers: Tensor) -> Tensor:
    """A batch-invariant sigmoid. On a CPU, PyTorch's own rounds differently at the end of a tensor."""
    return 1 / (1 + (-numbers).exp())
