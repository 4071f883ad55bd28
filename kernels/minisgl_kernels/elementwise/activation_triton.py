import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.elementwise.activation import CLAMPED_SLOPE, GELU_CUBIC, GELU_SLOPE, Activation
from minisgl_kernels.pdl_triton import wait_for_inputs

_BLOCK = 1024
_GELU_SLOPE, _GELU_CUBIC = tl.constexpr(GELU_SLOPE), tl.constexpr(GELU_CUBIC)
_CLAMPED_SLOPE = tl.constexpr(CLAMPED_SLOPE)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Combine float32 tiles as an `Activation` says. Every kernel that fuses a gate calls this."""
    logit = gate
    if ACTIVATION.name == "gelu_tanh":
        logit = gate * _GELU_SLOPE * (1 + gate * gate * _GELU_CUBIC)
    elif ACTIVATION.name == "clamped_swiglu":
        gate = tl.minimum(gate, ACTIVATION.limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -ACTIVATION.limit, ACTIVATION.limit, tl.PropagateNan.ALL) + 1
        logit = gate * _CLAMPED_SLOPE
    return gate * tl.sigmoid(logit) * up


@triton.jit
def _activate_and_multiply(
    gate_up: tl.tensor, out: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    # Neighbouring programs take neighbouring memory.
    row = (tl.program_id(0) // tl.cdiv(WIDTH, BLOCK)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    wait_for_inputs()
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, activate(gate, up, ACTIVATION), inside)


def activate_and_multiply(gate_up: Tensor, activation: Activation) -> Tensor:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _activate_and_multiply[(rows * cdiv(width, _BLOCK),)](
        gate_up, out, activation, width, _BLOCK, launch_pdl=card_of(out.device).supports_pdl
    )
    return out
