"""Formats the engine's output as responses and chunks of /v1/completions and /v1/chat/completions."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from minisgl.core.completion import Completion
from minisgl.core.logprob import Logprob
from minisgl.core.messages import TextOutput
from minisgl.core.tools import ToolCall
from minisgl.server.protocols.common.custom_tools import input_of
from minisgl.server.protocols.common.logprobs import TextLogprobs, chat_logprobs, vllm_prompt_logprobs
from minisgl.server.protocols.common.reply import Event


@dataclass(frozen=True)
class Asked:
    """The request's options for what its response includes."""

    model_name: str
    n: int
    include_usage: bool
    logprobs: int | None
    prompt_logprobs: int | None
    echo: bool
    stop_token: bool  # it is part of the text
    continuous_usage: bool  # in every chunk
    token_ids: bool
    tokens_as_ids: bool  # in logprobs
    weight_version: bool = False


class _Format(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, asked: Asked) -> None:
        self.asked = asked
        self.ids = [f"{self.id_prefix}-{uuid.uuid4().hex}"]
        self.head = {
            "id": self.ids[0],
            "created": int(time.time()),
            "model": asked.model_name,
        }
        self.begun: set[int] = set()  # the choices that have had output

    def opening(self, choices: list[Completion]) -> Iterator[Event]:
        yield from ()  # benchmark clients take any chunk for the first token

    def update(self, choices: list[Completion], index: int, output: TextOutput) -> Iterator[Event]:
        choice, is_first = choices[index], index not in self.begun
        self.begun.add(index)
        for chunk in self._chunks(choice, index, output, is_first):
            chunk |= self._version(choice) if output.finish_reason else {}
            yield chunk | {"usage": self._usage([choice])} if self.asked.continuous_usage else chunk

    def closing(self, choices: list[Completion]) -> Iterator[Event]:
        if self.asked.include_usage:
            yield self._chunk() | {"usage": self._usage(choices)}

    @abstractmethod
    def _chunks(
        self, choice: Completion, index: int, output: TextOutput, is_first: bool
    ) -> Iterator[dict[str, Any]]: ...

    def _token_ids(self, generated: Completion | TextOutput) -> dict[str, Any]:
        return {"token_ids": generated.token_ids} if self.asked.token_ids else {}

    def _prompt_ids(self, choice: Completion) -> dict[str, Any]:
        return {"prompt_token_ids": choice.prompt_ids} if self.asked.token_ids else {}

    def _whole(self, formatted: list[dict[str, Any]], choices: list[Completion]) -> dict[str, Any]:
        body = {"object": self.whole_object, "choices": formatted, "usage": self._usage(choices)}
        return self.head | body | self._version(max(choices, key=lambda one: one.finish_order))

    def _version(self, choice: Completion) -> dict[str, Any]:
        return {"metadata": {"weight_version": choice.weight_version}} if self.asked.weight_version else {}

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
        self.logprobs: dict[int, TextLogprobs] = defaultdict(
            lambda: TextLogprobs(asked.logprobs or 0, asked.tokens_as_ids)
        )

    def whole(self, choices: list[Completion]) -> Any:
        formatted = [
            self._format_choice(index, one) | self._prompt_ids(one) for index, one in enumerate(choices)
        ]
        return self._whole(formatted, choices)

    def _chunks(
        self, choice: Completion, index: int, output: TextOutput, is_first: bool
    ) -> Iterator[dict[str, Any]]:
        has_details = self.asked.token_ids or output.logprobs or output.prompt_logprobs
        if output.text or output.finish_reason or has_details:
            yield self._chunk(
                self._format_choice(index, output) | (self._prompt_ids(choice) if is_first else {})
            )

    def _format_choice(self, index: int, generated: Completion | TextOutput) -> dict[str, Any]:
        choice = _choice(index, {"text": generated.text}, generated.finish_reason) | self._token_ids(
            generated
        )
        if self.asked.logprobs is not None:
            # The stop token keeps its entry: lm-eval drops the last one, taking it for the generated token.
            prompt = generated.prompt_logprobs if self.asked.echo else None
            choice["logprobs"] = self.logprobs[index].format(
                prompt or [], generated.logprobs or [], generated.text
            )
        if generated.prompt_logprobs:
            choice |= self._prompt_logprobs(generated.prompt_logprobs)
        return choice


class ChatFormat(_Format):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, asked: Asked, custom_tools: frozenset[str], include_reasoning: bool) -> None:
        super().__init__(asked)
        self.custom_tools = custom_tools
        self.include_reasoning = include_reasoning

    def whole(self, choices: list[Completion]) -> Any:
        formatted = []
        for index, one in enumerate(choices):
            message = {"role": "assistant", "content": None if one.tool_calls else ""}
            message |= self._message_fields(one, [self._call(call) for call in one.tool_calls])
            choice = _choice(index, {"message": message}, _finish_reason(one))
            formatted.append(choice | {"logprobs": self._logprobs(one)} | self._token_ids(one))
        of_prompt = self._prompt_logprobs(choices[0].prompt_logprobs) | self._prompt_ids(choices[0])
        return self._whole(formatted, choices) | of_prompt

    def _chunks(
        self, choice: Completion, index: int, output: TextOutput, is_first: bool
    ) -> Iterator[dict[str, Any]]:
        if is_first:
            role = self._chunk(_choice(index, {"delta": {"role": "assistant", "content": ""}}))
            yield role | self._prompt_ids(choice) if len(self.begun) == 1 else role
        if output.prompt_logprobs and index == 0:
            yield self._chunk(_choice(index, {"delta": {}})) | self._prompt_logprobs(output.prompt_logprobs)
        calls = [{"index": call.index} | self._call(call) for call in self._call_deltas(choice, output)]
        if (delta := self._message_fields(output, calls)) or output.logprobs or self.asked.token_ids:
            details = {"logprobs": self._logprobs(output)} | self._token_ids(output)
            yield self._chunk(_choice(index, {"delta": delta}) | details)
        if output.finish_reason:
            yield self._chunk(_choice(index, {"delta": {}}, _finish_reason(choice)))

    def _call_deltas(self, choice: Completion, output: TextOutput) -> Iterator[ToolCall]:
        """Yield the tool-call deltas to stream: a function's in pieces, a custom tool's once complete.

        A custom tool's input must first be taken out of its JSON arguments.
        """
        calls = choice.tool_calls
        for piece in output.tool_calls or ():
            if piece.name and piece.index and calls[piece.index - 1].name in self.custom_tools:
                yield calls[piece.index - 1]
            if calls[piece.index].name not in self.custom_tools:
                yield piece
        if output.finish_reason and calls and calls[-1].name in self.custom_tools:
            yield calls[-1]

    def _message_fields(
        self, generated: Completion | TextOutput, calls: list[dict[str, Any]]
    ) -> dict[str, Any]:
        fields: dict[str, Any] = {"content": text} if (text := generated.text) else {}
        if self.include_reasoning and (reasoning := generated.reasoning):
            fields["reasoning_content"] = fields["reasoning"] = reasoning  # SGLang's name, and vLLM's
        if calls:
            fields["tool_calls"] = calls
        return fields

    def _call(self, call: ToolCall) -> dict[str, Any]:
        if not call.name:  # clients join all that is repeated, ids and names too
            return {"function": {"arguments": call.arguments}}
        if call.name in self.custom_tools:
            return {
                "id": call.id,
                "type": "custom",
                "custom": {"name": call.name, "input": input_of(call.arguments)},
            }
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _logprobs(self, generated: Completion | TextOutput) -> dict[str, Any] | None:
        if self.asked.logprobs is None:
            return None
        entries = generated.logprobs or []
        hides_stop_token = isinstance(generated.matched_stop, int) and not self.asked.stop_token
        return chat_logprobs(entries[:-1] if hides_stop_token else entries, self.asked.tokens_as_ids)


def _finish_reason(choice: Completion) -> str | None:
    return "tool_calls" if choice.tool_calls and choice.finish_reason == "stop" else choice.finish_reason


def _choice(index: int, content: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}
