"""Which decode rows of a step belong to one request."""

import itertools
from typing import NamedTuple

from minisgl.core.plan import NEWEST, StepPlan


class DraftRows(NamedTuple):
    """One request's decode rows in a step that verifies draft tokens."""

    slot: int
    row: int  # that of its own token. Its draft tokens have the rows after it
    num_drafts: int


def draft_rows_of(plan: StepPlan) -> list[DraftRows]:
    """Every decoding request, or none in a step without draft tokens."""
    firsts = [row for row, token in enumerate(plan.draft_tokens) if token == NEWEST]
    edges = itertools.pairwise([*firsts, len(plan.draft_tokens)])
    return [DraftRows(plan.slots[first], first, end - first - 1) for first, end in edges]
