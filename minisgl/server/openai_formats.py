"""How /v1/completions and /v1/chat/completions spell a generation."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from minisgl.core.completion import Completion
from minisgl.core.logprob import Logprob
from minisgl.core.messages import TextOutput
from minisgl.core.tools import ToolCall
from minisgl.server.logprob_shapes import TextLogprobs, chat_logprobs, vllm_prompt_logprobs
from minisgl.server.reply import Event


@dataclass(frozen=True)
class Asked:
    """What a request wants to see in its reply."""

    model_name: str
    n: int
    include_usage: bool
    logprobs: int | None
    prompt_logprobs: int | None
    echo: bool
    stop_token: bool  # it is part of the text


class _Format:
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, asked: Asked) -> None:
        self.asked = asked
        self.head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": asked.model_name,
        }

    def closing(self, choices: list[Completion]) -> Iterator[Event]:
        if self.asked.include_usage:
            yield self._chunk() | {"usage": self._usage(choices)}

    def _whole(self, spelled: list[dict[str, Any]], choices: list[Completion]) -> dict[str, Any]:
        return self.head | {"object": self.whole_object, "choices": spelled, "usage": self._usage(choices)}

    def _chunk(self, *choices: dict[str, Any]) -> dict[str, Any]:
        return self.head | {"object": self.chunk_object, "choices": choices}

    def _prompt_logprobs(self, entries: list[Logprob] | None) -> dict[str, Any]:
        if not entries or self.asked.prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": vllm_prompt_logprobs(entries, self.asked.prompt_logprobs)}

    def _usage(self, choices: list[Completion]) -> dict[str, Any]:
        # A prompt counts once, by its first choice; the others always find it cached.
        firsts = choices[:: self.asked.n]
        prompt_tokens = sum(choice.num_prompt_tokens for choice in firsts)
        completion_tokens = sum(len(choice.token_ids) for choice in choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(choice.num_cached_tokens for choice in firsts)},
        }


class CompletionFormat(_Format):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, asked: Asked) -> None:
        super().__init__(asked)
        self.logprobs: dict[int, TextLogprobs] = defaultdict(lambda: TextLogprobs(asked.logprobs or 0))

    def whole(self, choices: list[Completion]) -> Any:
        return self._whole([self._spelled(*choice) for choice in enumerate(choices)], choices)

    def opening(self, choices: list[Completion]) -> Iterator[Event]:
        yield from ()

    def update(self, choices: list[Completion], index: int, output: TextOutput) -> Iterator[Event]:
        if output.text or output.finish_reason or output.logprobs or output.prompt_logprobs:
            yield self._chunk(self._spelled(index, output))

    def _spelled(self, index: int, said: Completion | TextOutput) -> dict[str, Any]:
        choice = _choice(index, {"text": said.text}, said.finish_reason)
        if self.asked.logprobs is not None:
            # The stop token keeps its entry: lm-eval drops the last one, taking it for the generated token.
            prompt = said.prompt_logprobs if self.asked.echo else None
            choice["logprobs"] = self.logprobs[index].spell(prompt or [], said.logprobs or [], said.text)
        if said.prompt_logprobs:
            choice |= self._prompt_logprobs(said.prompt_logprobs)
        return choice


class ChatFormat(_Format):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole(self, choices: list[Completion]) -> Any:
        spelled = []
        for index, one in enumerate(choices):
            message = {"role": "assistant", "content": None if one.tool_calls else ""} | _said(one)
            choice = _choice(index, {"message": message}, _finish_reason(one))
            spelled.append(choice | {"logprobs": self._logprobs(one)})
        return self._whole(spelled, choices) | self._prompt_logprobs(choices[0].prompt_logprobs)

    def opening(self, choices: list[Completion]) -> Iterator[Event]:
        for index in range(len(choices)):
            yield self._chunk(_choice(index, {"delta": {"role": "assistant", "content": ""}}))

    def update(self, choices: list[Completion], index: int, output: TextOutput) -> Iterator[Event]:
        if output.prompt_logprobs and index == 0:
            yield self._chunk(_choice(index, {"delta": {}})) | self._prompt_logprobs(output.prompt_logprobs)
        if (delta := _said(output)) or output.logprobs:
            choice = _choice(index, {"delta": delta})
            choice["logprobs"] = self._logprobs(output)
            yield self._chunk(choice)
        if output.finish_reason:
            yield self._chunk(_choice(index, {"delta": {}}, _finish_reason(choices[index])))

    def _logprobs(self, said: Completion | TextOutput) -> dict[str, Any] | None:
        if self.asked.logprobs is None:
            return None
        entries = said.logprobs or []
        is_unspoken = isinstance(said.matched_stop, int) and not self.asked.stop_token
        return chat_logprobs(entries[:-1] if is_unspoken else entries)


def _said(said: Completion | TextOutput) -> dict[str, Any]:
    fields: dict[str, Any] = {"content": text} if (text := said.text) else {}
    if reasoning := said.reasoning:
        fields["reasoning_content"] = reasoning
    if said.tool_calls:
        is_delta = isinstance(said, TextOutput)
        fields["tool_calls"] = [
            ({"index": call.index} if is_delta else {}) | _call(call) for call in said.tool_calls
        ]
    return fields


def _call(call: ToolCall) -> dict[str, Any]:
    if not call.name:  # clients join all that is repeated, ids and names too
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _finish_reason(choice: Completion) -> str | None:
    return "tool_calls" if choice.tool_calls and choice.finish_reason == "stop" else choice.finish_reason


def _choice(index: int, content: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}
