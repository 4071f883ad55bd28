"""Continuous batching: which sequences run in each step, and with how many tokens."""

import itertools
from collections import deque
from collections.abc import Iterator

from minisgl.core.errors import PromptTooLongError
from minisgl.core.logprob import Logprob
from minisgl.core.messages import Accepted, Failed, FinishReason, Rejected, Request, TokenOutput, Totals
from minisgl.core.plan import NEWEST, NO_TOKEN, REJECTED, Capacity, Join, StepPlan, StepResult
from minisgl.kvcache.cache import Hit, KVCache
from minisgl.kvcache.hybrid_cache import HybridCache
from minisgl.scheduler import quarantine
from minisgl.scheduler.images import ImagePlanner
from minisgl.scheduler.queue import WaitingQueue
from minisgl.scheduler.sequence import Lease, PlanInFlight, Sequence
from minisgl.scheduler.shared_prefixes import find_shared_prefixes

# A cached prompt costs the device little, but the host still walks its pages, and that delays the decodes.
_MAX_ADMITTED_TOKENS = 2**20  # in one step
_NAN = "the model's logits are NaN: its weights are damaged, or its numbers overflow in this dtype"


class Scheduler:
    """A pure state machine: `plan` makes a step, and `commit` takes its result, perhaps a step later."""

    def __init__(self, capacity: Capacity, reuse_prefixes: bool = True) -> None:
        self.capacity = capacity
        self.reuse_prefixes = reuse_prefixes and not capacity.whole_prompts
        self.totals = Totals()
        self.waiting = WaitingQueue(capacity.num_slots)
        self.running: dict[int, Lease] = {}  # by request id, oldest first
        self.reset()

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running or self.in_flight)

    def add(self, request: Request) -> Accepted | Rejected:
        """Queues a request, unless it can never fit."""
        length, limit = len(request.prompt), self.capacity.max_seq_len
        if length + (request.params.max_tokens != 0) > limit:
            return Rejected.of(request.id, PromptTooLongError.of(request.prompt_field, length, limit))
        self.waiting.append(Sequence(request, limit, self.capacity.key_shift))
        return Accepted.of(request)

    def abort(self, request_id: int) -> TokenOutput | None:
        """Ends a request. Returns its last event, or None if it is unknown or has ended already."""
        if lease := self.running.get(request_id):
            self._release(lease)
            return _output(lease.sequence, [], "abort")
        sequence = self.waiting.remove(request_id)
        return _output(sequence, [], "abort") if sequence else None

    def plan(self, draft_tokens: dict[Lease, list[int]] | None = None) -> StepPlan | None:
        """The next step: a token for each decoding sequence, then prompt chunks. None if nothing can run yet.

        A plan with `draft_tokens` may have one other in flight beside it, before or after.
        """
        plan = StepPlan(follows_drafts=bool(self.in_flight and self.in_flight[-1].num_draft_tokens))
        self._preempt_for_the_next_in_line()
        rows = self._plan_decodes(plan, draft_tokens)
        if len(rows) > 1:
            plan.shared_prefixes = find_shared_prefixes(rows, plan.lengths, self.capacity.page_size)
        if self.waiting or self._prefilling:
            rows += self._plan_prefills(plan)
        self.cache.end_step()
        if not rows:
            if self.in_flight or len(self.running) < 2:
                return None
            self._preempt(self._youngest)  # several prompts are each waiting for the others' pages
            return self.plan()
        self.totals.steps += 1
        num_draft_tokens = len(plan.draft_tokens) - plan.draft_tokens.count(NEWEST)
        plan.draft_tokens = plan.draft_tokens if num_draft_tokens else []
        scored = [rows[chunk.row] for chunk in plan.scored]
        self.in_flight.append(PlanInFlight(rows[: plan.num_sampled], scored, num_draft_tokens))
        return plan

    def commit(self, result: StepResult) -> list[TokenOutput | Failed]:
        """Takes the result of the oldest plan in flight, and releases the sequences that it ends."""
        outputs: list[TokenOutput | Failed] = []
        sampled, scored, num_draft_tokens = self.in_flight.popleft()
        if num_draft_tokens:
            self._roll_back_rejected(sampled, result, num_draft_tokens)
        for lease, logprobs in zip(scored, result.prompt_logprobs, strict=True):
            if lease.prompt_logprobs:
                lease.prompt_logprobs += logprobs
        for row, (lease, token) in enumerate(zip(sampled, result.tokens, strict=True)):
            if lease.released or token == REJECTED:
                continue
            lease.num_pending_tokens -= 1
            if token == NO_TOKEN:
                outputs.append(Failed(lease.sequence.request.id, _NAN))
                self._release(lease)
                self.flush_cache()  # its KV may hold NaN too, which no later request must reuse
                continue
            if lease.sequence.request.params.max_tokens == 0:  # only its prompt was wanted
                output = _output(lease.sequence, [], "length")
                output.pooled = result.pooled[row] if result.pooled else b""
            else:
                output = _output(lease.sequence, [token], lease.sequence.append(token))
                self.totals.output_tokens += 1
                if row in result.logprobs:
                    output.logprobs = [result.logprobs[row]]
            outputs.append(output)
            if lease.prompt_logprobs:
                output.prompt_logprobs, lease.prompt_logprobs = lease.prompt_logprobs, None
                lease.sequence.wants_prompt_scored = False
            if output.finish_reason:
                self._release(lease)
        return outputs

    def reset(self) -> None:
        """Starts again on an empty device. Plans in flight are forgotten, and sequences rejoin in order."""
        for lease in reversed(self.running.values()):
            self.waiting.stopped(lease.sequence)
            self.waiting.put_first(lease.sequence)
        self.running.clear()
        self.in_flight: deque[PlanInFlight] = deque()
        self.cache = (HybridCache if self.capacity.num_states else KVCache)(
            self.capacity, self.reuse_prefixes
        )
        self.images = self.capacity.images and ImagePlanner(self.capacity.images)
        self.free_slots = list(reversed(range(self.capacity.num_slots)))
        self._prefilling: dict[Lease, None] = {}  # those with prompt tokens left to plan, oldest first

    def crashed(self) -> list[Failed]:
        """Resets after the workers have died. A request that is found to kill them is failed."""
        culprit = quarantine.blame([lease.sequence for lease in self.running.values()])
        self.reset()
        if culprit is None:
            return []
        self.waiting.remove(culprit.request.id)
        return [Failed(culprit.request.id, "this request crashed the workers even when it ran alone")]

    def flush_cache(self) -> None:
        self.cache.flush()
        if self.images:
            self.images.cached.clear()

    # Decoding

    def _plan_decodes(self, plan: StepPlan, draft_tokens: dict[Lease, list[int]] | None) -> list[Lease]:
        """Adds a row for each decoding sequence, and one for each draft token. Returns the rows' owners."""
        # While lengths are upper bounds, the page that a sequence lacks may be one that it won't need.
        rows, may_preempt = [], not plan.follows_drafts
        for lease in list(self.running.values()):
            if lease.decoding and not lease.released and self._decode(plan, lease, may_preempt):
                rows.append(lease)
                if draft_tokens:
                    plan.draft_tokens.append(NEWEST)
                    for token in draft_tokens.get(lease, ()):
                        if not self._decode(plan, lease, may_preempt=False):
                            break
                        plan.draft_tokens.append(token)
                        rows.append(lease)
        plan.slots, plan.counts = [lease.slot for lease in rows], [1] * len(rows)
        plan.num_decodes = plan.num_sampled = len(rows)
        return rows

    def _decode(self, plan: StepPlan, lease: Lease, may_preempt: bool) -> bool:
        """Plans one decode row. False if the sequence is at its length limit, or gets no page."""
        sequence, allocation, page_size = lease.sequence, lease.allocation, self.capacity.page_size
        if len(sequence.tokens) + lease.num_pending_tokens >= sequence.max_len:
            return False
        # The first branch is a fast path: in mid-page there is nothing to allocate, send or publish.
        num_full = lease.num_planned_tokens // page_size
        if len(allocation.nodes) == num_full < allocation.num_sent:
            lease.num_planned_tokens += 1
        elif num_full < len(allocation.pages[0]) or self._add_page(lease, may_preempt):
            self._advance(plan, lease, 1)
        else:
            return False
        lease.num_pending_tokens += 1
        plan.lengths.append(lease.num_planned_tokens)
        return True

    def _add_page(self, lease: Lease, may_preempt: bool) -> bool:
        """Allocates the next page. If none is left, preempts the youngest sequences, at last this one."""
        self._trim(lease)
        spare_pages = 0 if may_preempt else self._num_pages_kept_for_decodes
        while not self.cache.allocate(lease.allocation, lease.num_planned_tokens + 1, spare_pages):
            if not may_preempt:
                return False
            self._preempt(self._youngest)
            if lease.released:
                return False
        return True

    def _roll_back_rejected(self, sampled: list[Lease], result: StepResult, num_draft_tokens: int) -> None:
        """Rolls back rejected draft tokens before their pages are cached."""
        rejected = [lease for lease, token in zip(sampled, result.tokens, strict=True) if token == REJECTED]
        for lease in rejected:
            lease.num_planned_tokens -= 1
            lease.num_pending_tokens -= 1
        self.totals.proposed_tokens += num_draft_tokens
        self.totals.accepted_tokens += num_draft_tokens - len(rejected)

    # Prefill

    def _plan_prefills(self, plan: StepPlan) -> list[Lease]:
        """Adds prompt chunks, oldest first. Beside a long prompt, half the budget may go to short ones."""
        limit, chunks = self.capacity.max_mixed_step_tokens, dict[Lease, int]()
        # Decode rows wait for the whole step, so it is kept short. Prompts still get at least half of it.
        budget = (
            limit - min(plan.num_decodes, limit // 2)
            if plan.num_decodes
            else self.capacity.max_prefill_tokens
        )
        oldest = next(iter(self._prefilling), None)
        if (
            oldest
            and budget > 1
            and (oldest.num_tokens_to_prefill > budget or oldest.sequence.request.images)
        ):
            short = self._short_prompts(plan, oldest.num_tokens_to_prefill // 2)
            budget -= self._take_chunks(plan, short, budget // 2, chunks)
        under_way = [lease for lease in self._prefilling if lease not in chunks]
        newcomers = iter(lambda: self._admit(plan, self._next_in_line()), None)
        self._take_chunks(plan, itertools.chain(under_way, newcomers), budget, chunks)
        if self.images:
            self.images.end_step(plan)

        rows = sorted(chunks, key=lambda lease: lease.num_tokens_to_prefill > 0)  # those that sample go first
        for lease in rows:
            lease.write_chunk(plan, chunks[lease])
            self._trim(lease)
        return rows

    def _short_prompts(self, plan: StepPlan, max_tokens: int) -> Iterator[Lease]:
        """Prompts with at most `max_tokens` left to compute, shortest first. Admits those that wait."""
        lengths: dict[Lease | Sequence, int] = {one: one.num_tokens_to_prefill for one in self._prefilling}
        for sequence in self.waiting.contenders():
            if not sequence.num_uncached_tokens:
                sequence.num_uncached_tokens = len(sequence.tokens) - self._match(sequence).num_tokens
            lengths[sequence] = sequence.num_uncached_tokens
        has_room = True
        for one in sorted((one for one in lengths if lengths[one] <= max_tokens), key=lengths.__getitem__):
            if isinstance(one, Lease):
                yield one
            elif has_room and (lease := self._admit(plan, one)):
                yield lease
            else:
                has_room = False

    def _take_chunks(
        self, plan: StepPlan, leases: Iterator[Lease], budget: int, chunks: dict[Lease, int]
    ) -> int:
        """Gives each prompt in turn as many tokens as the budget and the pool allow. Returns their sum."""
        left, num_walked = budget, 0
        while left > 0 and num_walked <= _MAX_ADMITTED_TOKENS and (lease := next(leases, None)):
            if self.capacity.whole_prompts and left < lease.num_tokens_to_prefill:
                break
            if count := self._reserve(lease, min(left, lease.num_tokens_to_prefill)):
                self._advance(plan, lease, count)
                chunks[lease], left = count, left - count
            if not lease.num_tokens_to_prefill:
                del self._prefilling[lease]
            num_walked += len(lease.sequence.tokens)
        return budget - left

    def _reserve(self, lease: Lease, count: int) -> int:
        """Takes the pages for a chunk of about `count` tokens, or for less. Returns its length."""

        def allocate(count: int) -> bool:
            return self.cache.allocate(lease.allocation, lease.num_planned_tokens + count)

        if self.images and lease.sequence.request.images:
            return self.images.reserve(lease, count, lease is next(iter(self._prefilling)), allocate)
        while count and not allocate(count):
            count //= 2
        return count

    def _admit(self, plan: StepPlan, sequence: Sequence | None) -> Lease | None:
        """Gives a waiting sequence a slot and its cached prefix, if the pool has room for the rest."""
        youngest = self._youngest.sequence if self.running else None
        if (
            not sequence
            or not quarantine.may_join(sequence, youngest)
            or not self._fits(sequence.num_pages_needed)
            or (sequence.request.images and self.images and self.images.is_full)
            or (sequence.request.adapter and not self._has_room_for(sequence.request.adapter))
        ):
            return None
        if not (hit := self._match(sequence)).is_ready:
            return None
        if not self._fits(hit.num_pages_needed):
            if not self._prefilling:  # else another prompt may yet compute its prefix
                sequence.num_pages_needed = hit.num_pages_needed
            return None

        sequence.unshare()
        request, tokens = sequence.request, sequence.tokens
        sequence.num_pages_needed = sequence.num_uncached_tokens = 0
        lease = Lease(sequence, self.free_slots.pop(), self.cache.claim(hit), hit.num_tokens)
        self.waiting.started(sequence)
        self.running[request.id], self._prefilling[lease] = lease, None
        if sequence.wants_prompt_scored:
            lease.prompt_logprobs = [Logprob(tokens[0], None)]
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = hit.num_tokens
            self.totals.prompt_tokens += len(tokens)
            self.totals.cached_tokens += hit.num_tokens
        plan.joins.append(Join.of(lease.slot, request, tokens))
        return lease

    def _match(self, sequence: Sequence) -> Hit:
        # The cache holds no logits, so the last token is always computed, and so is a prompt to be scored.
        reusable = 0 if sequence.wants_prompt_scored else len(sequence.tokens) - 1
        return self.cache.match(sequence.salt, sequence.keys, reusable)

    def _fits(self, num_pages: int) -> bool:
        """Whether a slot is free, and `num_pages` beyond those that running sequences will soon take."""
        if not self.free_slots:
            return False
        if not self.running:  # `add` took only what fits the pool alone, if need be in smaller chunks
            return True
        promised = self._num_pages_kept_for_decodes + sum(
            self.cache.num_pages_lacking(lease.allocation, len(lease.sequence.tokens))
            for lease in self._prefilling
        )
        return num_pages + promised <= self.cache.pool.num_available

    def _next_in_line(self) -> Sequence | None:
        """The next sequence to admit. If --max-loras holds the first back, a base-model one may pass it."""
        first = self.waiting.first()
        if not first or not first.request.adapter or self._has_room_for(first.request.adapter):
            return first
        return next((one for one in self.waiting.contenders() if not one.request.adapter), None)

    def _has_room_for(self, adapter: str) -> bool:
        others = {lease.sequence.request.adapter for lease in self.running.values()} - {"", adapter}
        return len(others) < self.capacity.max_adapters

    # Pages and slots

    @property
    def _num_pages_kept_for_decodes(self) -> int:
        """The next page of each running sequence. Without it, a newcomer would be preempted at once."""
        return len(self.running) * len(self.capacity.windows)

    @property
    def _youngest(self) -> Lease:
        return next(reversed(self.running.values()))

    def _advance(self, plan: StepPlan, lease: Lease, count: int) -> None:
        """Plans `count` more tokens, for which the lease has pages."""
        row = range(lease.num_planned_tokens, lease.num_planned_tokens + count)
        lease.num_planned_tokens = row.stop
        self.cache.advance(plan, lease.allocation, lease.slot, lease.sequence.keys, row)

    def _trim(self, lease: Lease) -> None:
        """Frees pages behind the sliding windows, as of the last confirmed token: drafts may roll back."""
        self.cache.trim(lease.allocation, min(lease.num_planned_tokens, len(lease.sequence.tokens) - 1))

    def _preempt_for_the_next_in_line(self) -> None:
        """Preempts everything for a crash suspect, or one sequence of a client that crowds out another."""
        if not self.running or not (first := self.waiting.first()):
            return
        if quarantine.must_make_way(first, self._youngest.sequence):
            suspects = list(itertools.takewhile(quarantine.is_suspect, self.waiting.preempted.values()))
            for lease in reversed(list(self.running.values())):
                self._release(lease)
                self.waiting.put_first(lease.sequence)
            for suspect in reversed(suspects):
                self.waiting.put_first(suspect)
        elif (client := self.waiting.client_to_yield(first)) is not None and not self._fits(
            first.num_pages_needed
        ):
            leases = reversed(self.running.values())
            self._preempt(next(one for one in leases if one.sequence.request.client == client), yields=True)

    def _preempt(self, lease: Lease, yields: bool = False) -> None:
        """Requeues a sequence at the front. With `yields`, only ahead of its own client's requests."""
        self._release(lease)
        self.waiting.put_first(lease.sequence, of_its_client=yields)
        self.totals.preemptions += 1

    def _release(self, lease: Lease) -> None:
        """The one way out of a slot, for finish, abort and preemption. Late results are dropped."""
        self.cache.release(lease.allocation, lease.sequence.keys, lease.num_planned_tokens)
        self.free_slots.append(lease.slot)
        self.waiting.stopped(lease.sequence)
        del self.running[lease.sequence.request.id]
        self._prefilling.pop(lease, None)
        lease.released = True


def _output(sequence: Sequence, tokens: list[int], finish_reason: FinishReason | None) -> TokenOutput:
    return TokenOutput(sequence.request.id, tokens, finish_reason, sequence.num_cached_tokens or 0)
