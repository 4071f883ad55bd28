"""Builds chat messages from the protocols that send a turn as several typed blocks."""

from typing import Any

from minisgl.core import RequestError

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


class Conversation:
    """Blocks in a row from one speaker make one message, since many templates want the roles to alternate."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []

    def say(self, role: str, text: str) -> None:
        self._extend(role, "content", text)

    def think(self, text: str) -> None:
        if text:
            self._extend("assistant", "reasoning_content", text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def report(self, call_id: str, result: str) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": result})

    def finish(self) -> list[dict[str, Any]]:
        for message in self._messages:
            for key in ("content", "reasoning_content"):
                if isinstance(message.get(key), list):
                    message[key] = "\n".join(filter(None, message[key]))
        return self._messages

    def _extend(self, role: str, key: str, text: str) -> None:
        self._turn(role).setdefault(key, []).append(text)

    def _turn(self, role: str) -> dict[str, Any]:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def text_of(content: Any, field: str) -> str:
    """Of a string, null, or a list of text blocks."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise RequestError(f"{field} must be a string or a list of text blocks", field)
    return "\n".join(text_of_block(block, f"{field}[{index}]") for index, block in enumerate(content))


def text_of_block(block: Any, field: str) -> str:
    match block:
        case {"type": kind, "text": str(text)} if kind in _TEXT_TYPES:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)}:
            raise RequestError(
                f"{field}, of type {kind!r:.40}, is incomplete or not supported; this model takes only text",
                field,
            )
    raise RequestError(f"{field} must be an object with a type", field)
