"""Runs the workload through `LLM`, and keeps the tokens and their logprobs."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from minisgl.check.workload import MIN_CONTEXT, Workload, sample_text
from minisgl.config import Config
from minisgl.core import EngineError, SamplingParams, StartupError
from minisgl.core.logprob import LOGPROB_FLOOR
from minisgl.core.model_spec import ModelSpec
from minisgl.core.output import Output, TokenLogprob
from minisgl.engine.worker_group import WorkerGroup
from minisgl.llm import LLM

_MIN_CHUNKS = 3


@dataclass(frozen=True)
class Scored:
    """A sequence, and our results for each of its last `len(logprobs)` tokens."""

    tokens: list[int]
    logprobs: list[float]
    best_tokens: list[int]  # what we would choose in that token's place


@dataclass(frozen=True)
class Served:
    text: Scored
    replies: list[Scored]
    chosen_flags: dict[str, Any]  # what "auto" and the defaults came to
    num_chunks: int
    prefix_tokens: int
    cached_tokens: int  # of all the replies' prompts
    sample: tuple[str, str]  # the end of a prompt, and its reply


def run_served(config: Config, spec: ModelSpec, workload: Workload) -> Served:
    """Load the model, score the text, generate the replies, and free the model."""
    pool = config.num_pages * (config.page_size or 1) if config.num_pages else workload.text_tokens
    longest = min(workload.text_tokens, config.max_seq_len_override or spec.max_positions, pool)
    chunk = min(config.max_prefill_length, math.ceil(longest / _MIN_CHUNKS))
    with LLM(**vars(dataclasses.replace(config, max_prefill_length=chunk, language_model_only=True))) as llm:
        return _run(llm, workload)


def _run(llm: LLM, workload: Workload) -> Served:
    # Only the workers know the dtype that they chose, and the context that their memory allows.
    executor: Any = llm._engine and llm._engine.executor
    if (context := executor.capacity.max_seq_len) < MIN_CONTEXT:
        raise StartupError(f"check needs a context of {MIN_CONTEXT} tokens or more; this one has {context}")
    workload = workload.within(context)
    text = llm.tokenizer.encode(sample_text(), add_special_tokens=True, verbose=False)[: workload.text_tokens]

    (scored,) = _generate(llm, [text], [SamplingParams(max_tokens=0, prompt_logprobs=1)])
    entries = scored["prompt_logprobs"][1:]
    # A prompt that ends at the prefix makes it reusable, or for a hybrid all but its last page.
    _generate(llm, [text[: workload.prefix_tokens]], [SamplingParams(max_tokens=1)])
    prompts = workload.prompts(text)
    greedy = [SamplingParams(max_tokens=n, ignore_eos=True, logprobs=0) for n in workload.reply_lengths()]
    replies = _generate(llm, prompts, greedy)
    return Served(
        text=Scored(text, _logprobs(entries), [next(iter(entry["top_logprobs"])) for entry in entries]),
        replies=[
            Scored(prompt + reply["token_ids"], _logprobs(reply["logprobs"]), reply["token_ids"])
            for prompt, reply in zip(prompts, replies, strict=True)
        ],
        chosen_flags=(executor.ready if isinstance(executor, WorkerGroup) else executor).chosen_flags,
        num_chunks=math.ceil(len(text) / executor.capacity.max_prefill_tokens),
        prefix_tokens=workload.prefix_tokens,
        cached_tokens=sum(reply["cached_tokens"] for reply in replies),
        sample=(str(llm.tokenizer.decode(prompts[0][-24:])), replies[0]["text"]),
    )


def _generate(llm: LLM, prompts: list[list[int]], params: list[SamplingParams]) -> list[Output]:
    outputs = llm.generate(prompts, params)
    for output in outputs:
        if "error" in output:
            raise EngineError(output["error"])
    return outputs


def _logprobs(entries: list[TokenLogprob]) -> list[float]:
    """`LLM` reports a logprob that is not finite as the floor. Here it is NaN again."""
    values = (entry["logprob"] for entry in entries)
    return [math.nan if value is None or value <= LOGPROB_FLOOR else value for value in values]
