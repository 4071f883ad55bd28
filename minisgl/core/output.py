"""What `LLM` returns."""

from typing import Any, NotRequired, TypedDict

from minisgl.core.completion import Completion
from minisgl.core.logprob import Logprob
from minisgl.core.messages import FinishReason, Request


class TokenLogprob(TypedDict):
    token_id: int
    logprob: float | None  # None for a prompt's first token
    top_logprobs: dict[int, float]  # the likeliest tokens in its place, best first


class Output(TypedDict):
    prompt_index: int  # which of the call's prompts it answers
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    prompt_tokens: int
    cached_tokens: int
    weight_version: str  # of the weights that made its last token
    logprobs: NotRequired[list[TokenLogprob]]
    prompt_logprobs: NotRequired[list[TokenLogprob]]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]  # as OpenAI spells them, fit to go back into a chat
    error: NotRequired[str]  # why it ended with "abort"


def output_of(completion: Completion, request: Request, prompt_index: int) -> Output:
    output = Output(
        prompt_index=prompt_index,
        text=completion.text,
        token_ids=completion.token_ids,
        finish_reason=completion.finish_reason,
        prompt_tokens=completion.num_prompt_tokens,
        cached_tokens=completion.num_cached_tokens,
        weight_version=completion.weight_version,
    )
    if request.params.logprobs is not None:
        output["logprobs"] = list(map(_token_logprob, completion.logprobs))
    if request.params.prompt_logprobs is not None:
        output["prompt_logprobs"] = list(map(_token_logprob, completion.prompt_logprobs))
    if completion.reasoning:
        output["reasoning"] = completion.reasoning
    if completion.tool_calls:
        output["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in completion.tool_calls
        ]
    if completion.error:
        output["error"] = completion.error
    return output


def _token_logprob(entry: Logprob) -> TokenLogprob:
    top = dict(zip(entry.top_ids, entry.top_logprobs, strict=True))
    return TokenLogprob(token_id=entry.token_id, logprob=entry.logprob, top_logprobs=top)
