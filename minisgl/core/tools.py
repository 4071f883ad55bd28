"""Tools as a request offers them, and calls as a model makes them."""

from typing import Any, Literal

from msgspec import Struct


class Tool(Struct, frozen=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}  # a JSON schema


class ToolOffer(Struct, frozen=True):
    tools: list[Tool]
    choice: Literal["auto", "none", "required"] = "auto"
    only: str | None = None  # with "required", the one tool that must be called
    parallel: bool = True


class ToolCall(Struct):
    """A whole call, or a piece of one. A call's first piece has its id and name, and no other does."""

    index: int  # among the calls of its choice
    id: str = ""
    name: str = ""
    arguments: str = ""  # joined, a JSON object
