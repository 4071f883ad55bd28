"""The CPU's twin of `gather_inputs`."""

import numpy as np
from torch import Tensor

from minisgl_kernels.attention.rows import PagedRows
from minisgl_kernels.cpu_numba import kernel


@kernel
def _gather_inputs(
    threads: int,
    tokens: np.ndarray,
    newest: np.ndarray,
    rows: tuple[np.ndarray, ...],
    page_size: int,
    out: np.ndarray,
) -> None:
    page_table, slots, lengths, starts = rows
    for row, slot in enumerate(slots):
        for token in range(starts[row], starts[row + 1]):
            position = max(0, token + lengths[row] - starts[row + 1])
            out[0, token], out[1, token] = newest[slot] if tokens[token] < 0 else tokens[token], position
            out[2, token] = page_table[slot, position // page_size] * page_size + position % page_size


def gather_inputs(
    tokens: Tensor, newest: Tensor, rows: PagedRows, page_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    out = tokens.new_empty(3, len(tokens))
    _gather_inputs(tokens.numpy(), newest.numpy(), tuple(one.numpy() for one in rows), page_size, out.numpy())
    return out[0], out[1], out[2]
