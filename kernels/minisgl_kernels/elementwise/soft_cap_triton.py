import triton
import triton.language as tl
from torch import Tensor

from minisgl_kernels.card import card_of
from minisgl_kernels.cdiv import cdiv
from minisgl_kernels.pdl_triton import wait_for_inputs

_BLOCK = 2048


@triton.jit
def _soft_cap(logits: tl.tensor, CAP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    logits += tl.program_id(1).to(tl.int64) * WIDTH + columns
    wait_for_inputs()
    tanh = 2 * tl.sigmoid(tl.load(logits, columns < WIDTH) * (2 / CAP)) - 1
    tl.store(logits, CAP * tanh, columns < WIDTH)


def soft_cap(logits: Tensor, cap: float) -> None:
    rows, width = logits.shape
    _soft_cap[(cdiv(width, _BLOCK), rows)](
        logits, cap, width, _BLOCK, launch_pdl=card_of(logits.device).supports_pdl
    )
