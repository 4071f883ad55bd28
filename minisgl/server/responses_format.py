"""How /v1/responses spells a generation."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator
from types import MappingProxyType
from typing import Any

from msgspec import Raw

from minisgl.core.completion import Completion
from minisgl.core.logprob import Logprob
from minisgl.core.messages import TextOutput
from minisgl.server.blocks import Block, BlockStream, Change, blocks_of
from minisgl.server.errors import describe
from minisgl.server.logprob_shapes import chat_logprobs
from minisgl.server.reply import Event

_ID_PREFIXES = MappingProxyType({"reasoning": "rs", "text": "msg", "call": "fc"})
_EVENT_STEMS = MappingProxyType(
    {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
)


class ResponsesFormat:
    def __init__(self, settings: dict[str, Any]) -> None:
        """`settings` are the request's fields that a response repeats."""
        self.id = uuid.uuid4().hex
        self.head = settings | {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": int(time.time()),
            "store": False,
            "error": None,
        }
        self.stream = BlockStream()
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
        # The protocol's fields are flat, but OpenAI's client raises only for a nested `error`.
        yield self._event("error", code=code, message=str(error), param=body["error"]["param"], **body)
        failed = self._response("failed", []) | {"error": {"code": code, "message": str(error)}}
        yield self._event("response.failed", response=failed)

    def _response(self, status: str, items: list[dict[str, Any]]) -> dict[str, Any]:
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return self.head | {"status": status, "incomplete_details": details, "output": items, "usage": None}

    def _ended(self, choice: Completion, blocks: list[Block]) -> dict[str, Any]:
        status = _status(choice)
        items = [
            self._item(choice, block, status if block is blocks[-1] else "completed") for block in blocks
        ]
        return self._response(status, items) | {"usage": _usage(choice)}

    def _item(self, choice: Completion, block: Block, status: str) -> dict[str, Any]:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.content}
            return item | {"type": "function_call", **call}
        content = [] if status == "in_progress" else [_part(block, choice.logprobs)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id}{block.index}"

    def _events(self, choice: Completion, changes: Iterable[Change]) -> Iterator[Event]:
        for change, block in changes:
            if change == "opened":
                yield from self._opened(choice, block)
            elif change == "grew":
                yield self._grew(choice, block)
            else:
                yield from self._closed(choice, block, "completed")

    def _opened(self, choice: Completion, block: Block) -> Iterator[Event]:
        item = self._item(choice, block, "in_progress")
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._event_in(block, "content_part.added", part=_part(block, []))

    def _grew(self, choice: Completion, block: Block) -> Event:
        fields: dict[str, Any] = {"delta": block.pieces[-1]}
        if block.kind == "text":
            fields["logprobs"] = _logprobs(choice.logprobs[self.num_sent_logprobs :])
            self.num_sent_logprobs = len(choice.logprobs)
        return self._event_in(block, f"{_EVENT_STEMS[block.kind]}.delta", **fields)

    def _closed(self, choice: Completion, block: Block, status: str) -> Iterator[Event]:
        item = self._item(choice, block, status)
        name = f"{_EVENT_STEMS[block.kind]}.done"
        if block.kind == "call":
            yield self._event_in(block, name, name=block.name, arguments=block.content)
        else:
            [part] = item["content"]
            yield self._event_in(
                block, name, **{key: part[key] for key in ("text", "logprobs") if key in part}
            )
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
