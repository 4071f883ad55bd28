"""Dummy steps to run at start-up, so that no request waits for a kernel to compile or runs out of memory."""

import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from minisgl.attention import long_prompts
from minisgl.console import waiting_for
from minisgl.core import SamplingParams
from minisgl.core.cdiv import cdiv
from minisgl.core.images import ImageWork, PromptImage, Splice
from minisgl.core.plan import NEWEST, Capacity, Join, Masks, ScoredChunk, SharedPrefix, StepPlan

if TYPE_CHECKING:
    from minisgl.worker.worker import Worker

_SHORT_PROMPT = 2048  # tokens: too few for `long_prompts`


def warm_up(worker: "Worker") -> None:
    """Compiles the kernels by running eager steps, and then captures the CUDA graphs."""
    capacity, runner, graph_rows = worker.capacity, worker.runner, worker.memory.max_graph_rows
    plans = list(warm_up_plans(capacity)) if worker.device.type == "cuda" else []
    if plans:
        from minisgl_kernels.compilation_triton import compile_only

        with waiting_for("the kernels to compile"), compile_only():
            _submit(worker, plans)
    elif runner.model.kernels.decodes_on_cpu:
        with waiting_for("the kernels to compile"):
            _submit(worker, [_step(1, [], SamplingParams())])  # a CPU's kernels have no tilings
    if plans and runner.images:
        plans += image_plans(capacity, runner.images.largest_image())
    _submit(worker, plans)
    runner.capture(capacity, graph_rows)
    if worker.speculator:
        worker.speculator.capture(graph_rows)
    if plans:
        worker.submit(plans[0])  # the largest must also fit beside the graphs
        gc.collect()  # or all that loading made would set off a slow collection under a request
    worker.drain()


def _submit(worker: "Worker", plans: list[StepPlan]) -> None:
    for plan in plans:
        worker.submit(plan)
        if plan.awaits_masks:
            worker.submit_masks(Masks([0], b"\xff" * Masks.bytes_per_row(worker.sampler.vocab_size)))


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
    if capacity.max_request_draft_tokens:
        one = _step(1, [], elaborate)
        drafts = [NEWEST] + [0] * min(2, capacity.max_request_draft_tokens, capacity.max_seq_len - 1)
        count = len(drafts)
        yield StepPlan(
            [0] * count, [1] * count, [*range(1, count + 1)], [], count, count, one.joins, draft_tokens=drafts
        )
    longest = min(capacity.max_prefill_tokens, capacity.max_seq_len)
    # A chunk that `long_prompts` gathers for, on a cached prefix if it is too short alone.
    length = min(max(longest, cdiv(long_prompts.MIN_SCORES, longest)), capacity.max_seq_len)
    yield replace(_step(0, [longest], plain), lengths=[length])
    # A full step of shorter prompts, for the paged kernel's largest tiling.
    short = min(longest, _SHORT_PROMPT)
    yield _step(0, [short] * min(capacity.num_slots, capacity.max_prefill_tokens // short), plain)
    # A kernel's tile sizes depend on the step's size, and each tiling is compiled separately.
    for count in (2**power for power in range(12)):
        rows = min(count, capacity.num_slots)
        yield _step(rows, [], plain)
        yield replace(_step(rows, [], plain), shared_prefixes=[SharedPrefix(0, [0])])
        yield _step(0, [min(count, longest)], plain)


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
