"""What the detokenizer needs to parse a request's output."""

from msgspec import Struct


class ParserSettings(Struct, frozen=True, omit_defaults=True):
    """One request's settings for the reasoning and tool-call parsers, and what to echo.

    The encoder derives them from the prompt. The scheduler only passes them on to the detokenizer.
    """

    echo: str = ""  # goes before the output
    marker_ids: frozenset[int] = frozenset()  # special tokens that are not to be skipped
    reasoning_parser: str = ""  # empty if no reasoning can come
    in_reasoning: bool = False  # the prompt has opened it
    tool_parser: str = ""  # empty if no call can come
    json_calls: bool = False  # a grammar makes calls JSON, whatever the format
    parallel: bool = True
    tools: dict[str, dict[str, list[str]]] = {}  # the JSON types of each tool's parameters
    harmony_tokens: dict[int, str] = {}  # its control tokens by id, if the reply is in Harmony
    open_channel: str = ""  # of the Harmony message that the prompt ends in
    prompt_ids: list[int] = []  # only if the client asked to see them
