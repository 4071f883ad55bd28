"""Proposes what followed the last time that a request's text ended as it does now."""

from minisgl.core.plan import StepPlan
from minisgl.scheduler.sequence import Lease

MATCHED_TOKENS = 3
_INDEXED_PER_STEP = 2048  # so that a long prompt doesn't hold up a step


class _Index:
    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.followers: dict[tuple[int, ...], int] = {}  # where the token after each n-gram last stood
        self.end = MATCHED_TOKENS
        self.source = 0  # where the text that is being copied goes on
        self.length = 0  # of the request's text when `source` was found

    def find(self) -> int:
        """The place of the first token to propose, or 0."""
        tokens = self.lease.sequence.tokens
        for end in range(self.end, last := min(len(tokens), self.end + _INDEXED_PER_STEP)):
            self.followers[tuple(tokens[end - MATCHED_TOKENS : end])] = end
        self.end = max(self.end, last)
        # A copy that has gone right so far is a longer match than any that the index knows.
        new = tokens[self.length :]
        if self.source and tokens[self.source : self.source + len(new)] == new:
            self.source += len(new)
        else:
            self.source = self.followers.get(tuple(tokens[-MATCHED_TOKENS:]), 0)
        self.length = len(tokens)
        return self.source


class NgramProposer:
    cost = 0.0

    def __init__(self) -> None:
        self.indices: dict[int, _Index] = {}  # by slot

    def has_proposal(self, lease: Lease) -> bool:
        if lease.slot not in self.indices or self.indices[lease.slot].lease is not lease:
            self.indices[lease.slot] = _Index(lease)
        return bool(self.indices[lease.slot].find())

    def propose(self, counts: dict[Lease, int]) -> dict[Lease, list[int]]:
        # Where a match reaches the end of the text, the text is repeating itself.
        return {
            lease: (lease.sequence.tokens[self.indices[lease.slot].source :][:count] * count)[:count]
            for lease, count in counts.items()
        }

    def complete(self, plan: StepPlan, counts: dict[Lease, int]) -> None:
        return
