import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.pdl_triton import wait_for_inputs

_BLOCK = 1024


@triton.jit
def _multiply_by_sigmoid(
    attended: tl.tensor, gates: tl.tensor, WIDTH: tl.constexpr, GATE_STRIDE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = (tl.program_id(0) // tl.cdiv(WIDTH, BLOCK)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    attended += row * WIDTH + columns
    wait_for_inputs()
    gate = tl.load(gates + row * GATE_STRIDE + columns, inside).to(tl.float32)
    tl.store(attended, tl.load(attended, inside).to(tl.float32) * tl.sigmoid(gate), inside)


def multiply_by_sigmoid(attended: Tensor, gates: Tensor) -> None:
    rows, width = attended.shape
    _multiply_by_sigmoid[(rows * cdiv(width, _BLOCK),)](
        attended, gates, width, gates.stride(0), _BLOCK, launch_pdl=card_of(gates.device).supports_pdl
    )
