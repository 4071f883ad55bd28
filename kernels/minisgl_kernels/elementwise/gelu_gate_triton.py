import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.elementwise.activation_triton import activate
from minisgl_kernels.elementwise.gelu_gate import GELU
from minisgl_kernels.pdl_triton import wait_for_inputs


@triton.jit
def _gelu_gate(
    gates: tl.tensor, values: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    inside = columns < WIDTH
    gates += row * WIDTH + columns
    wait_for_inputs()
    value = tl.load(values + row * STRIDE + columns, inside).to(tl.float32)
    tl.store(gates, activate(tl.load(gates, inside).to(tl.float32), value, ACTIVATION), inside)


def gelu_gate(gates: Tensor, values: Tensor) -> Tensor:
    rows, width = gates.shape
    _gelu_gate[(rows,)](
        *(gates, values, GELU, width, values.stride(0)),
        num_warps=1,
        launch_pdl=card_of(gates.device).supports_pdl,
    )
    return gates
