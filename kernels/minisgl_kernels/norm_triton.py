import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _rms_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = tl.load(weight + columns, inside).to(tl.float32)
    row = tl.load(hidden + at, inside, other=0.0)
    if update is not None:
        row = (row.to(tl.float32) + tl.load(update + at, inside, other=0.0).to(tl.float32)).to(row.dtype)
        tl.store(hidden + at, row, inside)
    wide = row.to(tl.float32)
    tl.store(out + at, wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * scale, inside)


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, update: Tensor | None = None) -> Tensor:
    rows, width = hidden.shape
    out = torch.empty_like(hidden)
    block = triton.next_power_of_2(width)
    _rms_norm[(rows,)](
        hidden, update, weight, out, eps, width, block, num_warps=min(16, max(1, block // 256))
    )
    return out
