"""Tools as a request offers them, and calls as a model makes them."""

from typing import Any, Literal

from msgspec import DecodeError, Struct, json

from minisgl.core.errors import RequestError

INVALID_JSON = "INVALID_JSON"


class Tool(Struct, frozen=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}  # a JSON schema
    strict: bool = False  # even a call that the model chooses to make must fit it


class ToolOffer(Struct, frozen=True):
    tools: list[Tool]
    choice: Literal["auto", "none", "required"] = "auto"
    only: str | None = None  # with "required", the one tool that must be called
    parallel: bool = True

    @property
    def callable_tools(self) -> list[Tool]:
        return [tool for tool in self.tools if self.only in (None, tool.name)]


class ToolCall(Struct):
    """A whole call, or a piece of one. A call's first piece has its id and name, and no other does."""

    index: int  # among the calls of its choice
    id: str = ""
    name: str = ""
    arguments: str = ""  # joined, a JSON object, unless the reply was cut off


def arguments_of(text: str) -> dict[str, Any]:
    """For the places that take only a mapping. Text that is none stays readable, under a telling key."""
    try:
        return json.decode(text or "{}", type=dict[str, Any] | None) or {}
    except (DecodeError, UnicodeError, RecursionError):
        return {INVALID_JSON: text}


def tool_offer(tools: Any, tool_choice: Any = None, parallel: bool | None = None) -> ToolOffer | None:
    """From OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`; None if there is no tool."""
    if not isinstance(tools, list | tuple | None):
        raise RequestError("tools must be a list", "tools")
    offered = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools or ())]
    parallel = parallel is not False
    match tool_choice:
        case None | "auto" | "none":
            return ToolOffer(offered, tool_choice or "auto", None, parallel) if offered else None
        case "required":
            return ToolOffer(offered, "required", None, parallel)
        case {"type": "allowed_tools"}:
            match tool_choice.get("allowed_tools", tool_choice):  # the Responses API has it flat
                case {"mode": "auto" | "required" as mode, "tools": list(allowed)}:
                    kept = _allowed(offered, allowed)
                    return ToolOffer(kept, mode, None, parallel) if kept or mode == "required" else None
        case _ if (name := _named(tool_choice)) is not None:
            return ToolOffer(offered, "required", name, parallel)
    raise RequestError(
        'tool_choice must be "auto", "none", "required", {"type": "function", "function": {"name": ...}} '
        'or {"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [...]}}',
        "tool_choice",
    )


def _named(reference: Any) -> str | None:
    """The name of the tool that a `tool_choice` refers to."""
    match reference:
        case {"type": "function" | "custom" as kind}:
            match reference.get(kind, reference):
                case {"name": str(name)}:
                    return name
    return None


def _allowed(offered: list[Tool], references: list[Any]) -> list[Tool]:
    names = {_named(reference) for reference in references}
    if not names <= {tool.name for tool in offered}:
        raise RequestError("tool_choice allows a tool that is not in tools", "tool_choice")
    return [tool for tool in offered if tool.name in names]


def _tool(tool: Any, field: str) -> Tool:
    if not isinstance(tool, dict) or tool.get("type") not in (None, "function"):
        raise RequestError(f'{field} must be an object of the type "function"', "tools")
    function = tool.get("function", tool)  # the Responses API has it flat
    if isinstance(function, dict):
        match function.get("name"), function.get("description"), function.get("parameters"):
            case str(name), str() | None as description, dict() | None as parameters:
                return Tool(name, description or "", parameters or {}, function.get("strict") is True)
    raise RequestError(
        f"{field}.function needs a name, and may have a description (text) and parameters (a JSON schema)",
        "tools",
    )


def past_arguments(given: Any, field: str) -> dict[str, Any]:
    """Those of a call in the history. Raises RequestError."""
    arguments = arguments_of(given) if given and isinstance(given, str) else given or {}
    # What begins as an object may be our own reply, and refusing that would end the conversation for good.
    if not isinstance(arguments, dict) or (arguments == {INVALID_JSON: given} and given.lstrip()[:1] != "{"):
        raise RequestError(f"{field} has a call whose arguments are not a JSON object", field)
    return arguments
