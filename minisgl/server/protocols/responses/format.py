"""Formats the engine's output as a /v1/responses response, or as its stream of events."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from types import MappingProxyType
from typing import Any

from msgspec import Raw

from minisgl.core.completion import Completion
from minisgl.core.errors import PromptTooLongError
from minisgl.core.logprob import Logprob
from minisgl.core.messages import TextOutput
from minisgl.core.tools import arguments_of
from minisgl.server.http.errors import describe
from minisgl.server.protocols.common.blocks import Block, BlockStream, Change, blocks_of
from minisgl.server.protocols.common.custom_tools import InputStream, input_of
from minisgl.server.protocols.common.logprobs import chat_logprobs
from minisgl.server.protocols.common.reply import Event
from minisgl.server.protocols.responses.store import item_id, new_response_id
from minisgl.server.protocols.responses.tools import ARGUMENT_KEYS, Callee

_ID_PREFIXES = MappingProxyType(
    {
        "reasoning": "rs",
        "text": "msg",
        "function": "fc",
        "custom": "ctc",
        "apply_patch": "apc",
        "local_shell": "lsh",
        "shell": "sh",
        "tool_search": "tsc",
    }
)
# The other kinds have no event for a piece, so their item is sent when it is complete.
_EVENT_STEMS = MappingProxyType(
    {
        "reasoning": "reasoning_text",
        "text": "output_text",
        "function": "function_call_arguments",
        "custom": "custom_tool_call_input",
    }
)


class ResponsesFormat:
    def __init__(
        self,
        settings: dict[str, Any],
        callees: dict[str, Callee],
        keep: Callable[[dict[str, Any]], bool] | None,
    ) -> None:
        """`settings` are the request fields to echo. `keep` stores a response, and says if it could."""
        self.id = new_response_id()
        self.head = settings | {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "store": keep is not None,
            "error": None,
        }
        self.ids = [self.id]
        self.callees = callees
        self.keep = keep
        self.stream = BlockStream()
        self.custom_input = InputStream()
        self.sequence_numbers = itertools.count()
        self.num_sent_logprobs = 0

    def whole(self, choices: list[Completion]) -> Any:
        return self._ended(choices[0], blocks_of(choices[0]))

    def opening(self, choices: list[Completion]) -> Iterator[Event]:
        for name in ("response.created", "response.in_progress"):
            yield self._event(name, response=self._response("in_progress", []))

    def update(self, choices: list[Completion], index: int, output: TextOutput) -> Iterator[Event]:
        return self._events(choices[0], self.stream.feed(output))

    def closing(self, choices: list[Completion]) -> Iterator[Event]:
        choice = choices[0]
        yield from self._events(choice, self.stream.flush())
        yield from self._closed(choice, self.stream.blocks[-1], _status(choice))
        yield self._event(f"response.{_status(choice)}", response=self._ended(choice, self.stream.blocks))

    def failure(self, choices: list[Completion], error: Exception) -> Iterator[Event]:
        _, body = describe(error)
        code = "server_error" if body["error"]["type"] == "server_error" else "invalid_prompt"
        if isinstance(error, PromptTooLongError):
            code = "context_length_exceeded"
        # The protocol's fields are flat, but OpenAI's client raises only for a nested `error`.
        yield self._event("error", code=code, message=str(error), param=body["error"]["param"], **body)
        failed = self._response("failed", []) | {
            "error": {"code": code, "message": str(error)},
            "store": False,
        }
        yield self._event("response.failed", response=failed)

    def _response(self, status: str, items: list[dict[str, Any]]) -> dict[str, Any]:
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return self.head | {"status": status, "incomplete_details": details, "output": items, "usage": None}

    def _ended(self, choice: Completion, blocks: list[Block]) -> dict[str, Any]:
        status = _status(choice)
        items = [
            self._item(choice, block, status if block is blocks[-1] else "completed") for block in blocks
        ]
        response = self._response(status, items) | {"usage": _usage(choice)}
        return response | {"store": bool(self.keep and self.keep(response))}

    def _callee(self, block: Block) -> Callee:
        return self.callees.get(block.name) or Callee("function", block.name)

    def _kind(self, block: Block) -> str:
        return self._callee(block).type if block.kind == "call" else block.kind

    def _item(self, choice: Completion, block: Block, status: str) -> dict[str, Any]:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            return item | {"call_id": block.call_id} | _call(self._callee(block), block.content)
        content = [] if status == "in_progress" else [_part(block, choice.logprobs)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        return item_id(_ID_PREFIXES[self._kind(block)], self.id, block.index)

    def _events(self, choice: Completion, changes: Iterable[Change]) -> Iterator[Event]:
        for change, block in changes:
            if change == "closed":
                yield from self._closed(choice, block, "completed")
            elif self._kind(block) in _EVENT_STEMS:
                yield from self._opened(choice, block) if change == "opened" else self._grew(choice, block)

    def _opened(self, choice: Completion, block: Block) -> Iterator[Event]:
        self.custom_input = InputStream()
        item = self._item(choice, block, "in_progress")
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._event_in(block, "content_part.added", part=_part(block, []))

    def _grew(self, choice: Completion, block: Block) -> Iterator[Event]:
        kind, piece = self._kind(block), block.pieces[-1]
        fields: dict[str, Any] = {"delta": self.custom_input.feed(piece) if kind == "custom" else piece}
        if kind == "text":
            fields["logprobs"] = _logprobs(choice.logprobs[self.num_sent_logprobs :])
            self.num_sent_logprobs = len(choice.logprobs)
        if fields["delta"]:
            yield self._event_in(block, f"{_EVENT_STEMS[kind]}.delta", **fields)

    def _closed(self, choice: Completion, block: Block, status: str) -> Iterator[Event]:
        item, kind = self._item(choice, block, status), self._kind(block)
        stem = _EVENT_STEMS.get(kind)
        if stem is None:
            yield from self._opened(choice, block)
        elif kind == "function":
            yield self._event_in(block, f"{stem}.done", name=item["name"], arguments=item["arguments"])
        elif kind == "custom":
            if rest := self.custom_input.rest(item["input"]):
                yield self._event_in(block, f"{stem}.delta", delta=rest)
            yield self._event_in(block, f"{stem}.done", input=item["input"])
        else:
            [part] = item["content"]
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._event_in(block, f"{stem}.done", **whole)
            yield self._event_in(block, "content_part.done", part=part)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _event_in(self, block: Block, name: str, /, **fields: Any) -> Event:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(
            f"response.{name}", item_id=self._item_id(block), output_index=block.index, **fields
        )

    def _event(self, name: str, /, **fields: Any) -> Event:
        return {"type": name, "sequence_number": next(self.sequence_numbers), **fields}


def _status(choice: Completion) -> str:
    return "completed" if choice.finish_reason == "stop" else "incomplete"


def _call(callee: Callee, arguments: str) -> dict[str, Any]:
    """Return the fields of a tool-call item that depend on the tool's type."""
    named = {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
    if callee.type == "function":
        return {"type": "function_call", **named, "arguments": arguments}
    if callee.type == "custom":
        return {"type": "custom_tool_call", **named, "input": input_of(arguments)}
    fields = arguments_of(arguments)
    if callee.type == "local_shell":
        fields = {"type": "exec", "env": {}} | fields
    item = {"type": f"{callee.type}_call", ARGUMENT_KEYS[callee.type]: fields}
    return item | {"execution": "client"} if callee.type == "tool_search" else item


def _part(block: Block, logprobs: list[Logprob]) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.content}
    return {"type": "output_text", "text": block.content, "annotations": [], "logprobs": _logprobs(logprobs)}


def _logprobs(entries: list[Logprob]) -> list[Raw]:
    return chat_logprobs(entries)["content"]


def _usage(choice: Completion) -> dict[str, Any]:
    return {
        "input_tokens": choice.num_prompt_tokens,
        "input_tokens_details": {"cached_tokens": choice.num_cached_tokens, "cache_write_tokens": 0},
        "output_tokens": len(choice.token_ids),
        "output_tokens_details": {"reasoning_tokens": len(choice.reasoning_pieces)},  # a piece for each token
        "total_tokens": choice.num_prompt_tokens + len(choice.token_ids),
    }
