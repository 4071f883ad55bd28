from dataclasses import dataclass

from torch import Tensor

from minisgl.attention.backend import Attend


@dataclass(frozen=True)
class Batch:
    """One step as the model sees it: the tokens of all rows, end to end."""

    token_ids: Tensor
    positions: Tensor
    cells: Tensor  # where each token's KV goes
    attends: list[Attend]  # one for the decode rows and one for the prefill rows, where there are any
    sampled: Tensor | None  # the tokens whose logits are wanted, unless all are
