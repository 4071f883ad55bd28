"""A request inside the scheduler: `Sequence` for its whole life, and `Lease` for one stay in the batch."""

from dataclasses import dataclass
from typing import NamedTuple

from minisgl.core.logprob import Logprob
from minisgl.core.messages import FinishReason, Request
from minisgl.core.plan import ScoredChunk, StepPlan
from minisgl.kvcache.cache import Allocation
from minisgl.scheduler.cache_keys import cache_keys


class Sequence:
    """A request and its confirmed tokens. This is all that survives a preemption or a crash."""

    def __init__(self, request: Request, max_seq_len: int, key_shift: int = 0) -> None:
        self.request = request
        self.tokens = request.prompt  # and then the output. Choices share the list until they first run
        # The prefix cache knows it by these. `keys` is `tokens` itself, unless images or a drafter alter it.
        self.salt, self.keys = cache_keys(request, key_shift)
        self._key_shift = key_shift
        most = request.params.max_tokens
        self.max_len = max_seq_len if most is None else min(max_seq_len, len(request.prompt) + most)
        self.wants_prompt_scored = request.params.prompt_logprobs is not None  # until its first output
        self.num_cached_tokens: int | None = None  # what the cache held of the prompt when it first ran
        # While it waits: from its last prefix cache lookup, which is too slow to repeat at every step.
        self.num_pages_needed = self.num_uncached_tokens = 0
        self.num_crashes = self.length_at_crash = 0  # see quarantine.py

    def unshare(self) -> None:
        """Copies the prompt, which the other choices hold too, so that it can grow."""
        is_same, self.tokens = self.keys is self.tokens, list(self.tokens)
        self.keys = self.tokens if is_same else self.keys

    def append(self, token: int) -> FinishReason | None:
        """Adds an output token. Returns the finish reason, if it is the last."""
        self.tokens.append(token)
        if self.keys is not self.tokens:
            self.keys.insert(len(self.keys) - self._key_shift, token)
        if token in self.request.stop_ids:
            return "stop"
        return "length" if len(self.tokens) == self.max_len else None


@dataclass(eq=False, slots=True, weakref_slot=True)
class Lease:
    """A running sequence's hold on a slot and on pages. Its counts include steps that are still in flight."""

    sequence: Sequence
    slot: int
    allocation: Allocation
    num_planned_tokens: int  # tokens whose KV is computed, or will be by a plan in flight
    num_pending_tokens: int = 0  # sampled by a plan, and not yet back on the host
    decoding: bool = False  # its whole prompt is planned, and the device holds its next token
    released: bool = False
    prompt_logprobs: list[Logprob] | None = None  # so far, where they are wanted

    @property
    def num_tokens_to_prefill(self) -> int:
        return len(self.sequence.tokens) - self.num_planned_tokens

    def write_chunk(self, plan: StepPlan, count: int) -> None:
        """Adds its last `count` planned tokens to the plan, as a prefill row."""
        plan.slots.append(self.slot)
        plan.counts.append(count)
        plan.lengths.append(end := self.num_planned_tokens)
        plan.prompt_tokens += self.sequence.tokens[end - count : end]
        if self.prompt_logprobs:
            request = self.sequence.request
            next_tokens, top = request.prompt[end - count + 1 : end + 1], request.params.prompt_logprobs or 0
            plan.scored.append(ScoredChunk(len(plan.slots) - 1, next_tokens, top))
        if self.num_tokens_to_prefill:
            plan.next_tokens.append(self.sequence.tokens[end])
        else:
            self.decoding = True
            plan.num_sampled += 1
            self.num_pending_tokens += 1


class PlanInFlight(NamedTuple):
    """The lease behind each row of a submitted plan, so that its result can be handed out."""

    sampled: list[Lease]
    scored: list[Lease]
    num_draft_tokens: int
