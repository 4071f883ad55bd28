"""The tool-call and reasoning formats of each model family, by their parser names."""

import re
from dataclasses import dataclass
from types import MappingProxyType

DSML = "｜DSML｜"  # the one token in each of DeepSeek V3.2's tags
_INNER_TOKENS = re.compile(rf"({DSML}|<\|channel>)")


def pieces_of(marker: str) -> list[str]:
    """Split a marker into the parts that may be tokens of their own. Most markers are one such part."""
    return [piece for piece in _INNER_TOKENS.split(marker) if piece]


@dataclass(frozen=True)
class Tags:
    """The tags of an XML-style tool call, whose values are raw text. Each pair is (before, after)."""

    name: tuple[str, str]
    key: tuple[str, str]
    value: tuple[str, str]
    end: str = ""
    padding: str = ""  # may stand on each side of a value, and is no part of it
    typed: bool = False  # `true">` after the key announces a string, and `false">` JSON


@dataclass(frozen=True)
class Frame:
    """The text around a tool call that is a name and then its arguments, as sequences of markers."""

    before_name: tuple[str, ...]
    before_arguments: tuple[str, ...] = ()
    after_arguments: tuple[str, ...] = ()
    separator: str | None = ""  # between calls; None if each has its own `open` and `close`
    id_prefix: str = ""  # if set, the call's id stands for its name: this, the name, a colon and a number
    quote: str = ""  # if set, the arguments are not JSON: keys are bare, and strings are between these


@dataclass(frozen=True)
class ToolFormat:
    """How a model writes tool calls: between `open` and `close`, or if those are empty, at the start.

    A call is a JSON object with a name and arguments, unless `tags`, `frame` or `arguments_marker` is set.
    """

    open: str = ""
    close: str = ""
    tags: Tags | None = None
    # A call may also be its name, an optional id and its JSON arguments; JSON calls then form a list.
    id_marker: str = ""
    arguments_marker: str = ""
    arguments_key: str = "arguments"  # in a grammar; the parser takes either of the usual two
    frame: Frame | None = None
    stop: str = ""  # a token with which the model waits for the results

    @property
    def has_own_grammar(self) -> bool:
        """Whether a grammar can hold calls to this syntax. If not, enforced calls are JSON."""
        return not self.tags or self.tags.typed

    @property
    def markers(self) -> tuple[str, ...]:
        tags, frame = self.tags, self.frame
        inner: tuple[str, ...] = (*tags.name, *tags.key, *tags.value, tags.end) if tags else ()
        if frame:
            inner = (*frame.before_name, *frame.before_arguments, *frame.after_arguments, frame.quote)
        return (self.open, self.close, self.id_marker, self.arguments_marker, *inner)


@dataclass(frozen=True)
class ReasoningFormat:
    open: str
    close: str
    separates: bool = True  # if False, reasoning stays in the content, after `open`
    trims: bool = True  # line breaks around the reasoning are dropped, since the template adds its own


_HERMES = ToolFormat("<tool_call>", "</tool_call>")
_QWEN3_CODER = Tags(("<function=", ">"), ("<parameter=", ">"), ("", "</parameter>"), "</function>", "\n")
_MINIMAX = Tags(('<invoke name="', '">'), ('<parameter name="', '">'), ("", "</parameter>"), "</invoke>")
_GLM = Tags(("", ""), ("<arg_key>", "</arg_key>"), ("<arg_value>", "</arg_value>"))
_DSML = Tags(
    (f'<{DSML}invoke name="', '">'),
    (f'<{DSML}parameter name="', '" string="'),
    ("", f"</{DSML}parameter>"),
    f"</{DSML}invoke>",
    typed=True,
)
_CALLS = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_DEEPSEEK_V3 = Frame((_BEGIN, "function", _SEP), ("\n", "```json", "\n"), ("\n", "```", _END), "\n")
_KIMI = Frame(
    ("<|tool_call_begin|>",),
    ("<|tool_call_argument_begin|>",),
    ("<|tool_call_end|>",),
    id_prefix="functions.",
)
_GEMMA4 = Frame(("call:",), separator=None, quote='<|"|>')

TOOL_FORMATS = MappingProxyType(
    {
        **dict.fromkeys(("hermes", "qwen", "qwen25"), _HERMES),
        "qwen3_coder": ToolFormat("<tool_call>", "</tool_call>", _QWEN3_CODER),
        "minimax-m2": ToolFormat("<minimax:tool_call>", "</minimax:tool_call>", _MINIMAX),
        **dict.fromkeys(("glm45", "glm47"), ToolFormat("<tool_call>", "</tool_call>", _GLM)),
        "mistral": ToolFormat("[TOOL_CALLS]", id_marker="[CALL_ID]", arguments_marker="[ARGS]"),
        **dict.fromkeys(("llama3_json", "llama3"), ToolFormat(arguments_key="parameters")),
        "gemma4": ToolFormat("<|tool_call>", "<tool_call|>", frame=_GEMMA4, stop="<|tool_response>"),
        "deepseek_v3": ToolFormat(*_CALLS, frame=_DEEPSEEK_V3),
        "deepseek_v31": ToolFormat(*_CALLS, frame=Frame((_BEGIN,), (_SEP,), (_END,))),
        "deepseek_v32": ToolFormat(f"<{DSML}function_calls>", f"</{DSML}function_calls>", _DSML),
        "kimi_k2": ToolFormat("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", frame=_KIMI),
    }
)
REASONING_FORMATS = MappingProxyType(
    {
        **dict.fromkeys(("qwen3", "glm45", "minimax", "deepseek-r1"), ReasoningFormat("<think>", "</think>")),
        "minimax-append-think": ReasoningFormat("<think>", "</think>", separates=False),
        "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
        "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
        **dict.fromkeys(("deepseek_v3", "kimi_k2"), ReasoningFormat("<think>", "</think>", trims=False)),
    }
)

# For auto-detection: (texts that the chat template must all hold, parser name). The first match wins.
TOOL_SIGNS = (
    ("<|tool_call>", "gemma4"),
    (DSML, "function_calls", "deepseek_v32"),
    (_SEP, "```json", "deepseek_v3"),
    (_SEP, "deepseek_v31"),
    ("<|tool_calls_section_begin|>", "kimi_k2"),
    ("<minimax:tool_call>", "minimax-m2"),
    ("<arg_key>", "glm47"),
    ("<parameter=", "qwen3_coder"),
    ("<tool_call>", "hermes"),
    ("[TOOL_CALLS]", "mistral"),
    ("ipython", "llama3_json"),
)
REASONING_SIGNS = (
    ("<|channel>thought", "gemma4"),
    (DSML, "<think>", "deepseek_v3"),
    ("<|im_middle|>", "<think>", "kimi_k2"),
    ("[THINK]", "mistral"),
    ("<think>", "qwen3"),
    ("</think>", "qwen3"),
)
