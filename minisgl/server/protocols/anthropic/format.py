"""Formats the engine's output as a /v1/messages response, or as its stream of events."""

import uuid
from collections.abc import Iterable, Iterator
from types import MappingProxyType
from typing import Any

from minisgl.core.completion import Completion
from minisgl.core.messages import TextOutput
from minisgl.core.tools import INVALID_JSON, arguments_of
from minisgl.server.http.errors import describe_for_anthropic
from minisgl.server.protocols.common.blocks import Block, BlockStream, Change, blocks_of
from minisgl.server.protocols.common.reply import Event

_DELTAS = MappingProxyType(
    {
        "reasoning": ("thinking_delta", "thinking"),
        "text": ("text_delta", "text"),
        "call": ("input_json_delta", "partial_json"),
    }
)
_SIGNATURE = "unsigned"  # some clients drop a thinking block that has none


class AnthropicFormat:
    def __init__(self, model_name: str, omit_thinking: bool) -> None:
        self.head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
        }
        self.ids = [self.head["id"]]
        self.omit_thinking = omit_thinking
        self.stream = BlockStream()

    def whole(self, choices: list[Completion]) -> Any:
        return self._message(choices[0], blocks_of(choices[0]))

    def opening(self, choices: list[Completion]) -> Iterator[Event]:
        yield {"type": "message_start", "message": self._message(choices[0], [])}

    def update(self, choices: list[Completion], index: int, output: TextOutput) -> Iterator[Event]:
        return self._events(self.stream.feed(output))

    def closing(self, choices: list[Completion]) -> Iterator[Event]:
        yield from self._events(self.stream.flush())
        yield from self._events([("closed", self.stream.blocks[-1])])
        yield {"type": "message_delta", "delta": _stop(choices[0]), "usage": _usage(choices[0])}
        yield {"type": "message_stop"}

    def failure(self, choices: list[Completion], error: Exception) -> Iterator[Event]:
        yield describe_for_anthropic(error)[1]

    def _message(self, choice: Completion, blocks: list[Block]) -> dict[str, Any]:
        content = [self._block(block, choice.finish_reason == "length") for block in blocks]
        return self.head | {"content": content, **_stop(choice), "usage": _usage(choice)}

    def _block(self, block: Block, is_cut: bool = False) -> dict[str, Any]:
        if block.kind == "call":
            given = arguments_of(block.content)
            given = {} if is_cut and INVALID_JSON in given else given  # as at Anthropic; stop_reason tells
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": given}
        if block.kind == "reasoning":
            thinking = "" if self.omit_thinking else block.content
            return {"type": "thinking", "thinking": thinking, "signature": _SIGNATURE}
        return {"type": "text", "text": block.content}

    def _events(self, changes: Iterable[Change]) -> Iterator[Event]:
        for change, block in changes:
            is_thinking = block.kind == "reasoning"
            if change == "opened":
                yield {
                    "type": "content_block_start",
                    "index": block.index,
                    "content_block": self._block(block),
                }
            elif change == "closed":
                if is_thinking:
                    yield _delta(block, "signature_delta", "signature", _SIGNATURE)
                yield {"type": "content_block_stop", "index": block.index}
            elif not (is_thinking and self.omit_thinking):
                yield _delta(block, *_DELTAS[block.kind], block.pieces[-1])


def _delta(block: Block, kind: str, key: str, piece: str) -> Event:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}


def _stop(choice: Completion) -> dict[str, str | None]:
    if choice.finish_reason != "stop":
        return {"stop_reason": choice.finish_reason and "max_tokens", "stop_sequence": None}
    if isinstance(choice.matched_stop, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.matched_stop}
    return {"stop_reason": "tool_use" if choice.tool_calls else "end_turn", "stop_sequence": None}


def _usage(choice: Completion) -> dict[str, int]:
    return {
        "input_tokens": choice.num_prompt_tokens - choice.num_cached_tokens,  # clients add the three up
        "cache_read_input_tokens": choice.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(choice.token_ids),
    }
