"""Tools, past calls and their results, as chat templates take them."""

import json
from typing import Any

from minisgl.core import RequestError
from minisgl.core.tools import INVALID_JSON, Tool, arguments_of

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
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def past_calls(calls: Any, field: str) -> list[dict[str, Any]]:
    """Clients send arguments as a string of JSON, and templates expect a mapping."""
    if not isinstance(calls, list):
        raise RequestError(f"{field} must be a list", field)
    return [_past_call(call, field) for call in calls]


def as_plain_text(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that knows no tools: all of it goes into the content, as Hermes models see it."""
    plain: list[dict[str, Any]] = []
    last_role = None
    for message in messages:
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            earlier = [plain.pop()["content"]] if last_role == "tool" else []
            plain.append({"role": "user", "content": "\n".join([*earlier, result])})
        else:
            calls = [_spelled(call["function"]) for call in message.get("tool_calls", ())]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(rest | {"content": "\n".join(filter(None, [message["content"], *calls]))})
        last_role = message["role"]
    if not tools:
        return plain
    instructions = _INSTRUCTIONS.format(tools="\n".join(json.dumps(one, ensure_ascii=False) for one in tools))
    if plain[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *plain]
    return [plain[0] | {"content": f"{plain[0]['content']}\n\n{instructions}"}, *plain[1:]]


def _past_call(call: Any, field: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RequestError(f"{field} has a call without function.name", field)
    given: Any = function.get("arguments") or {}
    arguments = arguments_of(given) if isinstance(given, str) else given
    # What begins as an object may be our own reply, and refusing that would end the conversation for good.
    if not isinstance(arguments, dict) or (arguments == {INVALID_JSON: given} and given.lstrip()[:1] != "{"):
        raise RequestError(f"{field} has a call whose arguments are not a JSON object", field)
    return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}


def _spelled(function: dict[str, Any]) -> str:
    return f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>"
