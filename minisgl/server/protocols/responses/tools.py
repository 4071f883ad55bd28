"""Converts the tools of /v1/responses to plain functions, the only kind that chat templates know."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from minisgl.core import RequestError
from minisgl.core.tools import ToolOffer, tool_offer
from minisgl.server.http.bodies import without_nulls
from minisgl.server.protocols.common.custom_tools import custom_function
from minisgl.text.grammars.schemas import MAX_NAME_LENGTH, MAX_TOOLS

# They run at OpenAI. For `tool_search`, `shell` and `video_read`, the tool says where it runs.
_HOSTED = (
    "clock",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
)
_TEXT = MappingProxyType({"type": "string"})

# Tools that the client runs, and that are named by their type. A call has its arguments under this key.
ARGUMENT_KEYS = MappingProxyType(
    {"apply_patch": "operation", "local_shell": "action", "shell": "action", "tool_search": "arguments"}
)


@dataclass(frozen=True)
class Callee:
    """A tool's identity as the client knows it: its type, name and namespace."""

    type: str
    name: str
    namespace: str | None = None

    @property
    def function_name(self) -> str:
        """The name that the model sees. The separator is not a dot, which Mistral's tokenizers refuse."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class Toolset:
    """The tools of one request: those of `tools`, and those that items of `input` add."""

    def __init__(self) -> None:
        self.callees: dict[str, Callee] = {}  # by function name
        self.left_out: set[str] = set()  # the types of hosted tools
        self._functions: dict[str, dict[str, Any]] = {}

    def add(self, tools: Any, field: str) -> list[str]:
        """Add tool definitions, replacing any of the same name, and return their function names."""
        added: dict[str, None] = {}
        for callee, function in self._flattened(tools, field, None):
            name = callee.function_name
            if len(name) > MAX_NAME_LENGTH:  # at once, since each tool of a namespace repeats its name
                raise _refusal(f"{field} has {name!r:.40}, a name over {MAX_NAME_LENGTH} characters", field)
            if name in added or self.callees.setdefault(name, callee) != callee:
                raise _refusal(f"{field} has a second tool of the name {name!r:.40}", field)
            self._functions[name], added[name] = function | {"name": name}, None
            if len(self.callees) > MAX_TOOLS:
                raise _refusal(f"{field} brings the tools beyond the limit of {MAX_TOOLS}", field)
        return [*added]

    def offer(self, choice: str | dict[str, Any], parallel: bool) -> ToolOffer | None:
        match choice:
            case {"type": "allowed_tools", "tools": list(allowed)} if len(allowed) > MAX_TOOLS:
                raise RequestError(f"tool_choice may allow at most {MAX_TOOLS} tools", "tool_choice")
            case {"type": "allowed_tools", "tools": list(allowed), **rest}:
                names = {name: None for one in allowed if not is_hosted(one) for name in self._named(one)}
                tools = [{"type": "function", "function": {"name": name}} for name in names]
                choice = {"type": "allowed_tools", "mode": rest.get("mode") or "auto", "tools": tools}
            case dict():
                if len(found := self._named(choice)) > 1:
                    raise RequestError("tool_choice fits several tools; give its namespace", "tool_choice")
                choice = {"type": "function", "name": found[0]}
        return tool_offer([*self._functions.values()], choice, parallel)

    def _flattened(
        self, tools: Any, field: str, namespace: str | None
    ) -> Iterator[tuple[Callee, dict[str, Any]]]:
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise _refusal(f"{field} must be a list of objects", field)
        for index, tool in enumerate(map(without_nulls, tools)):
            match tool:
                case _ if is_hosted(tool):
                    self.left_out.add(tool["type"])
                case {"allowed_callers": ["programmatic"]}:
                    self.left_out.add("programmatic_tool_calling")
                case {"type": "namespace", "name": str(name)} if namespace is None:
                    about = tool.get("description")
                    for callee, function in self._flattened(
                        tool.get("tools"), f"{field}[{index}].tools", name
                    ):
                        if about:  # said once, since it may be a whole manual
                            own = function.get("description", "")
                            function, about = function | {"description": f"{name}: {about}\n\n{own}"}, None
                        yield callee, function
                case {"type": "function", "name": str(name)}:
                    keys = ("description", "parameters", "strict")
                    yield Callee("function", name, namespace), {key: tool[key] for key in keys if key in tool}
                case {"type": "custom", "name": str(name)}:
                    function = custom_function(tool.get("description", ""), tool.get("format"))
                    yield Callee("custom", name, namespace), function
                case {"type": str(kind)} if kind in ARGUMENT_KEYS and namespace is None:
                    yield Callee(kind, kind), _built_in_function(tool)
                case {"type": "computer" | "computer_use_preview" | "video_read" as kind}:
                    raise _refusal(
                        f"{field}[{index}], {kind}, is a tool that only OpenAI's models know", field
                    )
                case _:
                    raise _refusal(
                        f"{field}[{index}] must be a function, a custom tool or a namespace, with a name, "
                        "or one of OpenAI's own tools",
                        field,
                    )

    def _named(self, choice: Any) -> list[str]:
        """Return the function names that a `tool_choice`, or one of its allowed tools, refers to."""
        match choice:
            case {"type": "namespace", "name": str(namespace)}:
                found = [name for name, callee in self.callees.items() if callee.namespace == namespace]
            case {"type": "function" | "custom", "name": str(wanted)}:
                if namespace := choice.get("namespace"):
                    wanted = f"{namespace}__{wanted}"
                found = [wanted] if wanted in self.callees else self._in_namespaces(wanted)
            case {"type": str(kind)} if kind in ARGUMENT_KEYS and kind in self.callees:
                found = [kind]
            case _:
                found = []
        if not found:
            message = "tool_choice names a tool that is not in tools, or a hosted one, which can't run here"
            raise RequestError(message, "tool_choice")
        return found

    def _in_namespaces(self, wanted: str) -> list[str]:
        return [
            name for name, one in self.callees.items() if wanted in (one.name, f"{one.namespace}.{one.name}")
        ]


def is_hosted(tool: Any) -> bool:
    """Whether a tool runs at OpenAI rather than at the client."""
    match tool:
        case {"type": "tool_search" | "video_read"}:
            return tool.get("execution") != "client"
        case {"type": "shell", "environment": {"type": place}}:
            return place != "local"
        case {"type": kind}:
            return kind in _HOSTED
    return False


def _built_in_function(tool: dict[str, Any]) -> dict[str, Any]:
    """Describe one of OpenAI's built-in tools as a function, for models that weren't trained on it."""
    texts = {"type": "array", "items": {**_TEXT}}
    match tool["type"]:
        case "tool_search":
            return {key: tool[key] for key in ("description", "parameters") if key in tool}
        case "shell":
            about, parameters = "Runs shell commands, one after the other.", _object(commands=texts)
            match tool.get("environment"):
                case {"skills": [_, *_] as skills}:
                    about += f" These folders hold instructions for special tasks: {skills}"
        case "local_shell":
            about, parameters = "Runs a program, given with its arguments.", _object(command=texts)
        case _:
            about = (
                "Creates, updates or deletes a file. In the diff, a line starts with + if it is new, with - "
                "if it is removed and with a space if it stays; a line of @@ starts each hunk of an update. "
                "To delete a file, leave the diff empty."
            )
            kinds = _TEXT | {"enum": ["create_file", "update_file", "delete_file"]}
            parameters = _object(type=kinds, path={**_TEXT}, diff={**_TEXT})
    return {"description": about, "parameters": parameters, "strict": True}


def _object(**properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def _refusal(message: str, field: str) -> RequestError:
    return RequestError(message, "tools" if field.startswith("tools") else field)
