"""Turns the items of a /v1/responses request into the messages of a chat."""

import json
from types import MappingProxyType
from typing import Any

from minisgl.core import RequestError
from minisgl.core.tools import past_arguments
from minisgl.server.http.bodies import without_nulls
from minisgl.server.protocols.common.conversation import Conversation
from minisgl.server.protocols.responses.tools import ARGUMENT_KEYS, Callee, Toolset
from minisgl.text.templates.content import text_of, text_of_result

# Records of what hosted tools did at OpenAI. What the model made of them is in its messages.
LEFT_OUT = (
    "clock_call",
    "clock_call_output",
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_approval_request",
    "mcp_approval_response",
    "mcp_call",
    "mcp_list_tools",
    "program",
    "program_output",
    "reasoning_deadline",
    "web_search_call",
)
REFUSED = MappingProxyType(
    {
        "compaction": "only OpenAI can decrypt it",
        "compaction_trigger": "this server does not compact; ask the model for a summary",
        "configuration_update": "send reasoning, text and tools as fields of the request",
        **dict.fromkeys(
            ("computer_call", "computer_call_output"), "only OpenAI's models know the computer tool"
        ),
        **dict.fromkeys(
            (
                "video_metadata_call",
                "video_metadata_call_output",
                "video_read_call",
                "video_read_call_output",
            ),
            "this model can't see a video",
        ),
    }
)

Item = dict[str, Any]


def messages_of(
    instructions: str | None, items: list[tuple[str, Item]], tools: Toolset, keeps_past_reasoning: bool
) -> list[dict[str, Any]]:
    """Convert a conversation's items to chat messages, and add any tools that they define to `tools`.

    Each item is paired with its field name, for errors.
    """
    conversation = Conversation()
    if instructions:
        conversation.say("system", instructions)
    last_question = max(
        (place for place, (_, item) in enumerate(items) if item.get("role") == "user"), default=0
    )
    for place, (field, item) in enumerate(items):
        if item.get("type") != "reasoning" or keeps_past_reasoning or place >= last_question:
            _add(conversation, {"type": "message"} | without_nulls(item), field, tools)
    return conversation.finish()


def _add(conversation: Conversation, item: Item, field: str, tools: Toolset) -> None:
    match item:
        case {"type": "message", "role": "system" | "developer" | "user" | "assistant" as role}:
            conversation.say(role, text_of(item.get("content"), f"{field}.content"))
        case {"type": "reasoning"}:
            key = "content" if item.get("content") else "summary"
            conversation.think(text_of(item.get(key), f"{field}.{key}"))
        case {"type": "current_time_reminder", "current_time": str(time)}:
            conversation.say("developer", f"The time is now {time}.")
        case {"type": "additional_tools"}:
            tools.add(item.get("tools"), f"{field}.tools")
        case {"type": "tool_search_output"}:
            names = tools.add(item.get("tools"), f"{field}.tools")
            if item.get("execution") != "server" and isinstance(call_id := item.get("call_id"), str):
                conversation.report(call_id, f"Tools found: {', '.join(names) or 'none'}")
        case {"type": "tool_search_call"} if item.get("execution") == "server" or "call_id" not in item:
            pass
        case {"type": kind} if kind in LEFT_OUT:
            pass
        case {"type": str(kind)} if kind in REFUSED:
            raise RequestError(f"{field}, of type {kind}, is not supported: {REFUSED[kind]}", field)
        case {"type": str(kind), "call_id": str(call_id)} if kind.endswith("_call"):
            conversation.call(call_id, *_call(item, field))
        case {"type": str(kind)} if kind.endswith("_call_output"):
            conversation.report(str(item.get("call_id") or item.get("id", "")), _result(item, field))
        case _:
            raise _malformed(field)


def _call(item: Item, field: str) -> tuple[str, str]:
    """Return a past call's function name and JSON arguments, as the model wrote them."""
    kind, namespace = item["type"].removesuffix("_call"), item.get("namespace")
    match item:
        case {"type": "function_call", "name": str(name), "arguments": str(arguments)}:
            past_arguments(arguments, field)  # here, where the item's place in `input` is known
            return Callee(kind, name, namespace).function_name, arguments
        case {"type": "custom_tool_call", "name": str(name), "input": str(text)}:
            return Callee("custom", name, namespace).function_name, json.dumps({"input": text})
        case {"type": "tool_search_call", "arguments": str(arguments)}:
            return kind, json.dumps(past_arguments(arguments, field))
        case _ if kind in ARGUMENT_KEYS and isinstance(fields := item.get(ARGUMENT_KEYS[kind]), dict):
            return kind, json.dumps(without_nulls(fields))
    raise _malformed(field)


def _result(item: Item, field: str) -> str:
    output = item.get("output")
    match item["type"].removesuffix("_call_output"):
        case "function" | "custom_tool" | "local_shell":
            return text_of_result(output, f"{field}.output")
        case "shell":
            return json.dumps(output, ensure_ascii=False)
        case "apply_patch":
            return f"{item.get('status', 'completed')}\n{text_of(output, f'{field}.output')}".rstrip()
    raise _malformed(field)


def _malformed(field: str) -> RequestError:
    return RequestError(
        f"{field} is incomplete or of an unknown type; a message needs a role, and a call needs "
        "call_id, name, and arguments or input",
        field,
    )
