from dataclasses import dataclass

from torch import Tensor

from minisgl.attention.backend import Attend
from minisgl_kernels.rows import PagedRows


@dataclass
class Batch:
    """One step as the model sees it: the tokens of all rows, end to end."""

    token_ids: Tensor
    positions: Tensor
    cells: Tensor  # where each token's KV goes
    attends: list[Attend]  # one for the decode rows and one for the prefill rows, where there are any
    sampled: Tensor | None  # the tokens whose logits are wanted, unless all are
    # Latent attention takes these in place of `attends`.
    rows: PagedRows
    longest: int  # no row is longer
    chosen_cells: Tensor | None = None  # each token's keys, left by an indexer for the layers after it
