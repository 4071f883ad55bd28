"""Verification of draft tokens, for speculative decoding."""

import torch
from torch import Tensor


def verify_draft_tokens(drawn: Tensor, inputs: Tensor, slots: Tensor, newest: Tensor) -> Tensor:
    """Return `drawn`, [rows], with -1 in each row whose input is a rejected draft token or follows one.

    `inputs`, [decode rows], has -1 in a request's first row, and its draft tokens in the rows after that. A
    draft token is accepted if the previous row sampled that very token. Rows are sampled with the noise that
    plain decoding would have used, so speculation doesn't change the output.

    Each request's last valid token is also written to its slot in `newest`, [slots].
    """
    inputs = torch.nn.functional.pad(inputs, (0, len(drawn) - len(inputs)), value=-1)
    first = inputs < 0
    rejections = (~first & (inputs != drawn.roll(1))).cumsum(0)
    accepted = (
        rejections == (rejections * first).cummax(0).values
    )  # no rejection since the request's first row
    is_last = accepted & (inputs.roll(-1) != drawn)
    newest[slots[is_last]] = drawn[is_last].clamp(min=0)  # NO_TOKEN is not a valid token id
    return drawn.where(accepted, -1)
