"""N-gram drafting (prompt lookup): find the sequence's last tokens earlier in it, and draft what followed."""

from weakref import WeakKeyDictionary

from minisgl.scheduler.sequence import Lease

# Tried in this order. A 1-gram match is often wrong, but it catches a copy at its very start.
MATCH_LENGTHS = (3, 2, 1)
_INDEXED_PER_STEP = 1024  # so that a long prompt doesn't hold up a step


class _Index:
    """One sequence's n-grams, indexed incrementally as it grows."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens  # the sequence's own list, which grows
        self.followers: dict[tuple[int, ...], int] = {}  # the position after each n-gram's last match
        self.end = 0  # tokens indexed so far
        self.source = 0  # the position of the next token to copy
        self.length = 0  # the sequence's length when `source` was found

    def find(self) -> int:
        """Update the index, and return the position from which to copy draft tokens, or 0 if none."""
        tokens, last = self.tokens, min(len(self.tokens), self.end + _INDEXED_PER_STEP)
        for length in MATCH_LENGTHS:
            for end in range(max(length, self.end), last):
                self.followers[tuple(tokens[end - length : end])] = end
        self.end = last
        # If the new tokens continued the last match, keep it: it is longer than any n-gram in the index.
        new = tokens[self.length :]
        if self.source and tokens[self.source : self.source + len(new)] == new:
            self.source += len(new)
        else:
            matches = (self.followers.get(tuple(tokens[-length:])) for length in MATCH_LENGTHS)
            self.source = next(filter(None, matches), 0)
        self.length = len(tokens)
        return self.source


class NgramProposer:
    def __init__(self) -> None:
        self.indices = WeakKeyDictionary[Lease, _Index]()

    def can_propose(self, lease: Lease) -> bool:
        return bool(self.indices.setdefault(lease, _Index(lease.sequence.tokens)).find())

    def propose(self, counts: dict[Lease, int]) -> dict[Lease, list[int]]:
        """Copies from each match, past the tokens that are still in flight: it takes those to fit it too."""
        draft_tokens = {}
        for lease, count in counts.items():
            source, end = self.indices[lease].source, lease.num_pending_tokens + count
            # A match that runs into the sequence's end means that the text is periodic, so repeat it.
            draft_tokens[lease] = (lease.sequence.tokens[source : source + end] * end)[end - count : end]
        return draft_tokens
