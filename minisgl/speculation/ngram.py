"""Proposes what followed the last time that a request's text ended as it does now."""

from weakref import WeakKeyDictionary

from minisgl.core.plan import StepPlan
from minisgl.scheduler.sequence import Lease

# The first that is found counts. A lone token is often wrong, but it catches a copy at its very start.
MATCH_LENGTHS = (3, 2, 1)
_INDEXED_PER_STEP = 1024  # so that a long prompt doesn't hold up a step


class _Index:
    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens  # the sequence's own list, which grows
        self.followers: dict[tuple[int, ...], int] = {}  # where the token after each n-gram last stood
        self.end = 0
        self.source = 0  # where the text that is being copied goes on
        self.length = 0  # of the request's text when `source` was found

    def find(self) -> int:
        """The place of the first token to propose, or 0."""
        tokens, last = self.tokens, min(len(self.tokens), self.end + _INDEXED_PER_STEP)
        for length in MATCH_LENGTHS:
            for end in range(max(length, self.end), last):
                self.followers[tuple(tokens[end - length : end])] = end
        self.end = last
        # A copy that has gone right so far is a longer match than any that the index knows.
        new = tokens[self.length :]
        if self.source and tokens[self.source : self.source + len(new)] == new:
            self.source += len(new)
        else:
            matches = (self.followers.get(tuple(tokens[-length:])) for length in MATCH_LENGTHS)
            self.source = next(filter(None, matches), 0)
        self.length = len(tokens)
        return self.source


class NgramProposer:
    cost = 0.0

    def __init__(self) -> None:
        self.indices = WeakKeyDictionary[Lease, _Index]()

    def has_proposal(self, lease: Lease) -> bool:
        return bool(self.indices.setdefault(lease, _Index(lease.sequence.tokens)).find())

    def propose(self, counts: dict[Lease, int]) -> dict[Lease, list[int]]:
        proposals = {}
        for lease, count in counts.items():
            source = self.indices[lease].source
            # Where a match reaches the end of the text, the text is repeating itself.
            proposals[lease] = (lease.sequence.tokens[source : source + count] * count)[:count]
        return proposals

    def complete(self, plan: StepPlan, counts: dict[Lease, int]) -> None:
        return
