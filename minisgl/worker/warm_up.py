"""Dummy steps to run at start-up, so that no request waits for a kernel to compile or runs out of memory."""

from collections.abc import Iterator

from msgspec.structs import replace

from minisgl.attention import long_prompts
from minisgl.core import SamplingParams
from minisgl.core.cdiv import cdiv
from minisgl.core.images import ImageWork, PromptImage, Splice
from minisgl.core.plan import NEWEST, Capacity, Join, ScoredChunk, SharedPrefix, StepPlan


def warm_up_plans(capacity: Capacity) -> Iterator[StepPlan]:
    """Yield steps that cover the largest batch, every sampling feature and every kernel tiling.

    They have no page writes, so every slot still points at the padding page and the KV cache stays untouched.
    """
    plain = SamplingParams(temperature=1.0)
    elaborate = SamplingParams(
        temperature=1.0, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1.0}, logprobs=2
    )

    counts: list[int] = []
    while (left := capacity.max_prefill_tokens - sum(counts)) and len(counts) < capacity.num_slots:
        counts.append(min(left, capacity.max_seq_len))
    largest = _step(capacity.num_slots - len(counts), counts, elaborate)
    yield replace(largest, scored=[ScoredChunk(largest.num_decodes, [0] * min(counts[0], 256), 2)])
    yield replace(_step(1, [], plain), awaits_masks=True)
    if capacity.max_stream_draft_tokens:
        one = _step(1, [], elaborate)
        drafts = [NEWEST] + [0] * min(2, capacity.max_stream_draft_tokens, capacity.max_seq_len - 1)
        count = len(drafts)
        yield StepPlan(
            [0] * count, [1] * count, [*range(1, count + 1)], [], count, count, one.joins, draft_tokens=drafts
        )
    longest = min(capacity.max_prefill_tokens, capacity.max_seq_len)
    length = min(max(longest, cdiv(long_prompts.MIN_SCORES, longest)), capacity.max_seq_len)
    yield replace(_step(0, [longest], plain), lengths=[length])
    # A kernel's tile sizes depend on the step's size, and each tiling is compiled separately.
    for count in (2**power for power in range(12)):
        rows = min(count, capacity.num_slots)
        yield _step(rows, [], plain)
        yield replace(_step(rows, [], plain), shared_prefixes=[SharedPrefix(0, [0])])
        yield _step(0, [min(count, longest)], plain)


def one_decode() -> StepPlan:
    """A step of one decode row. It compiles all of a CPU's kernels, since they have no tilings."""
    return _step(1, [], SamplingParams())


def image_plans(capacity: Capacity, image: PromptImage) -> list[StepPlan]:
    """A step that encodes an image, and computes as much of it as a chunk can."""
    count = min(
        image.length, capacity.max_seq_len, max(capacity.max_prefill_tokens, capacity.min_chunk_tokens)
    )
    work = ImageWork([], [image], [Splice(image.digest, 0, 0, 0, count)])
    return [replace(_step(0, [count], SamplingParams()), images=work)]


def _step(num_decodes: int, prompt_counts: list[int], params: SamplingParams) -> StepPlan:
    counts = [1] * num_decodes + prompt_counts
    slots = list(range(len(counts)))
    return StepPlan(
        slots=slots,
        counts=counts,
        lengths=counts,
        prompt_tokens=[0] * sum(prompt_counts),
        num_decodes=num_decodes,
        num_sampled=len(slots),
        joins=[Join(slot, params, 0, frozenset(), 1, [0, 0]) for slot in slots],
    )
