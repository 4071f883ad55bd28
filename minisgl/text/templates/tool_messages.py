"""Converts tool definitions, past calls and their results to the forms that chat templates take."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from minisgl.core import RequestError
from minisgl.core.tools import Tool, past_arguments
from minisgl.text.parsers.call_pieces import SHORT_ID

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, reply with its name and arguments as JSON between these tags:
<tool_call>
{{"name": <function name>, "arguments": <JSON object>}}
</tool_call>"""


def described(tool: Tool) -> dict[str, Any]:
    """Return a tool's definition in OpenAI's function format."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def past_calls(calls: Any, field: str) -> list[dict[str, Any]]:
    """Validate a message's tool calls, and parse their JSON arguments into the dicts that templates take."""
    if not isinstance(calls, list):
        raise RequestError(f"{field} must be a list", field)
    return [_past_call(call, field) for call in calls]


def with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    """Give a message's calls, or its result, ids of nine letters and digits, as Mistral's models need."""
    if message["role"] == "tool":
        return message | {"tool_call_id": _short_id(message.get("tool_call_id"))}
    calls = [call | {"id": _short_id(call.get("id"))} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def one_call_each(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Split parallel calls into a message each, followed by its result, for templates that need that."""
    turns: list[list[dict[str, Any]]] = []
    for message in messages:
        if message["role"] != "tool" or not turns:
            turns.append([])
        turns[-1].append(message)
    return [message for first, *results in turns for message in _in_pairs(first, results)]


def as_plain_text(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]], knows_system: bool
) -> list[dict[str, Any]]:
    """Write tools, calls and results into the content in Hermes format, for templates without tools."""
    turns: list[tuple[dict[str, Any], list[str]]] = []
    last_role = None
    for message in messages:
        role, content = message["role"], message["content"]
        # Results speak as the user, and many templates want the roles to alternate.
        if last_role != "tool" or role not in ("tool", "user"):
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            turns.append(({"role": "user"} if role == "tool" else rest, []))
        body = result_as_user_message(message)["content"] if role == "tool" else content
        turns[-1][1].extend([body, *(_call_text(call["function"]) for call in message.get("tool_calls", ()))])
        last_role = role
    plain = [message | {"content": "\n".join(filter(None, parts))} for message, parts in turns]
    if not tools:
        return plain
    instructions = _INSTRUCTIONS.format(tools="\n".join(json.dumps(one, ensure_ascii=False) for one in tools))
    return with_instructions(plain, instructions, knows_system)


def result_as_user_message(result: dict[str, Any]) -> dict[str, Any]:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def in_order_of_calls(
    results: Iterable[dict[str, Any]], calls: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Sort results for a template that shows no ids, where only its place says what a result belongs to."""
    places = {str(call.get("id")): place for place, call in enumerate(calls)}
    return sorted(results, key=lambda result: places.get(str(result.get("tool_call_id")), len(calls)))


def with_instructions(
    messages: list[dict[str, Any]], instructions: str, knows_system: bool
) -> list[dict[str, Any]]:
    """Add text to the system message or, for a template without that role, to the first message."""
    first, *later = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *later]
    if knows_system:
        return [{"role": "system", "content": instructions}, *messages]
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *later]


def _in_pairs(message: dict[str, Any], results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if len(calls := message.get("tool_calls", ())) < 2:
        return [message, *results]
    results = in_order_of_calls(results, calls)
    asking = [message | {"tool_calls": calls[:1]}]
    asking += ({"role": message["role"], "content": "", "tool_calls": [call]} for call in calls[1:])
    return [one for pair in itertools.zip_longest(asking, results) for one in pair if one]


def _past_call(call: Any, field: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RequestError(f"{field} has a call without function.name", field)
    arguments = past_arguments(function.get("arguments"), field)
    return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}


def _short_id(given: Any) -> str:
    """A conversation may have begun with another model, whose ids are longer."""
    if isinstance(given, str) and SHORT_ID.fullmatch(given):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _call_text(function: dict[str, Any]) -> str:
    return f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>"
