"""Validates a chat's messages, and normalises them to the form that templates expect."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from minisgl.core import RequestError
from minisgl.core.messages import SYSTEM_ROLES, Chat
from minisgl.text.templates.call_history import with_argument_text
from minisgl.text.templates.past_reasoning import ThinkingStyle, with_plain_content, with_reasoning_fields
from minisgl.text.templates.tool_messages import past_calls
from minisgl.text.templates.turn_order import joined

_ROLES = ("system", "developer", "user", "assistant", "tool")
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)


def plain_messages(
    chat: Chat, knows_developer: bool, style: ThinkingStyle, arguments_as_text: bool = False
) -> list[dict[str, Any]]:
    if not chat.messages:
        raise RequestError("messages must not be empty", "messages")
    messages = [_plain(one, f"messages[{index}]", style) for index, one in enumerate(chat.messages)]
    if arguments_as_text:
        messages = list(map(with_argument_text, messages, chat.messages))
    messages = list(_without_billing_header(messages))
    return messages if knows_developer else list(_without_developer(messages))


def _without_billing_header(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Drop a line that Anthropic's agents change in each request, so that nothing after it would be cached.

    Gateways pass it on to the other protocols too.
    """
    for message in messages:
        content = message["content"]
        if message["role"] not in SYSTEM_ROLES or not (content and isinstance(content, str)):
            yield message
        elif rest := _BILLING_HEADER.sub("", content):
            yield message | {"content": rest}


def _without_developer(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Turn developer messages into system messages.

    Adjacent ones are merged, since templates refuse or drop a second system message.
    """
    for _, group in itertools.groupby(messages, lambda one: one["role"] in SYSTEM_ROLES):
        run = list(group)
        if any(one["role"] == "developer" for one in run):
            yield run[0] | {"role": "system", "content": joined([one["content"] for one in run])}
        else:
            yield from run


def _plain(message: Any, field: str, style: ThinkingStyle) -> dict[str, Any]:
    """Normalise one message: no nulls, and content that is a string."""
    role = message.get("role") if isinstance(message, dict) else None
    if role not in _ROLES:
        raise RequestError(f"{field}.role must be one of {', '.join(_ROLES)}", f"{field}.role")
    plain = {key: value for key, value in message.items() if value is not None}
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = past_calls(calls, f"{field}.tool_calls")
    return with_reasoning_fields(with_plain_content(plain, f"{field}.content", style))
