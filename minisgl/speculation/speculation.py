"""Chooses how many tokens to draft for each request, from its acceptance rate and their cost."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from minisgl.core.plan import MAX_DRAFTING_REQUESTS, REJECTED, Capacity, StepPlan, StepResult
from minisgl.scheduler.scheduler import Scheduler
from minisgl.scheduler.sequence import Lease, PlanInFlight
from minisgl.speculation.ngram import NgramProposer

_MIN_GAIN, _NO_OVERLAP_COST = 0.03, 0.1  # as fractions of a plain step
_DECAY, _IDLE_DECAY = 0.9, 0.99  # the counts' decay per step, with draft tokens and without


@dataclass
class _Acceptance:
    """A request's counts of accepted and rejected draft tokens, with exponential decay."""

    accepted: float = 0
    rejected: float = 0

    @property
    def chance(self) -> float:
        """The estimated probability that a draft token is accepted, given that those before it were.

        The prior is optimistic, so that a new request gets a try.
        """
        return (self.accepted + 1.2) / (self.accepted + self.rejected + 2)

    def decay(self, kept: float) -> None:
        self.accepted, self.rejected = self.accepted * kept, self.rejected * kept


class Speculation:
    """Wraps the scheduler's `plan`, adding draft tokens when they are expected to raise throughput."""

    def __init__(self, algorithm: str, capacity: Capacity) -> None:
        self.capacity = capacity
        self.ngrams = NgramProposer() if algorithm == "ngram" else None  # other drafters are the worker's
        self.records = WeakKeyDictionary[Lease, _Acceptance]()

    def plan(self, scheduler: Scheduler, masked: Container[int] = ()) -> StepPlan | None:
        """Plan the next step, or return None to wait. `masked` has the ids of requests under a grammar."""
        counts, in_flight = self.choose_counts(scheduler, masked), scheduler.in_flight
        has_drafts = counts or any(one.num_draft_tokens for one in in_flight)
        if has_drafts and len(in_flight) > self.capacity.overlaps_drafts:
            return None
        if self.ngrams:
            return scheduler.plan(self.ngrams.propose(counts))
        return scheduler.plan({lease: [0] * count for lease, count in counts.items()})

    def learn(self, plan: PlanInFlight, result: StepResult) -> None:
        """Update the acceptance rates from a step's result."""
        if not plan.num_draft_tokens:
            return
        rows = zip(plan.sampled, result.tokens, strict=True)
        rejected = Counter(lease for lease, token in rows if token == REJECTED)
        for lease, num_rows in Counter(plan.sampled).items():
            if num_rows > 1:
                (record := self.records.setdefault(lease, _Acceptance())).decay(_DECAY)
                record.accepted += num_rows - 1 - rejected[lease]
                record.rejected += bool(rejected[lease])

    def choose_counts(self, scheduler: Scheduler, masked: Container[int]) -> dict[Lease, int]:
        """Return the number of tokens to draft for each request, or {} if a plain step would be faster."""
        if not 0 < (num_running := len(scheduler.running)) <= MAX_DRAFTING_REQUESTS:
            return {}
        # `price` is the time that one more draft token per request adds, as a fraction of a plain step.
        row_cost = self.capacity.row_cost
        price = (num_running * row_cost + self.capacity.draft_cost) / (1 + num_running * row_cost)
        least = _MIN_GAIN if self.capacity.overlaps_drafts else _NO_OVERLAP_COST
        counts, gain, room = {}, 0.0, self.capacity.max_draft_tokens
        for lease in scheduler.running.values():
            if not lease.decoding or lease.sequence.request.id in masked:
                continue
            record = self.records.setdefault(lease, _Acceptance())
            # Add draft tokens while that raises `rate`, the expected tokens per plain step's time.
            chance, most = record.chance, min(self.capacity.max_request_draft_tokens, room)
            count, expected, rate = 0, 1.0, 1.0
            while count < most and chance ** (count + 1) > price * rate:
                count += 1
                expected += chance**count
                rate = expected / (1 + price * count)
            if rate < 1 + least:
                record.decay(_IDLE_DECAY)
            elif not self.ngrams or self.ngrams.can_propose(lease):
                counts[lease], gain, room = count, gain + rate - 1, room - count
        return counts if gain >= least * num_running else {}
