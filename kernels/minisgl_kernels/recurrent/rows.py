"""How a recurrent kernel finds each row's state. States lie in blocks, which the scheduler hands out."""

from typing import NamedTuple

from torch import Tensor


class StateRows(NamedTuple):
    """Rows of a step, one for each sequence. All tensors are int32.

    A row goes on from the state in its block, and leaves its new state there. One that starts at position 0
    starts from zeros, whatever the block holds. A row of no tokens is padding, and touches nothing.
    """

    blocks: Tensor  # [slots]: the block of each slot's state
    # [slots, snapshots, 2]: a length and a block. A prefill row that reaches that length in this step also
    # writes the state after exactly so many tokens to that block. Unused entries have length 0.
    snapshots: Tensor
    slots: Tensor  # [rows]
    lengths: Tensor  # [rows]: of each sequence, with its new tokens
    starts: Tensor  # [rows + 1]: row r has the step's tokens from starts[r] up to starts[r + 1]


class RecurrentPlan(NamedTuple):
    """A step's rows, as a recurrent mixer gets them. The decode rows have one token each, and come first."""

    decodes: StateRows | None
    prefills: StateRows | None
    verified: StateRows | None = None  # the decode rows again, joined by request, in a step with draft tokens
