"""Fits past calls and results to the templates of DeepSeek, Kimi and Gemma 4.

The aim is a prompt that repeats what the model wrote, so that the next turn finds it in the prefix cache.
"""

import itertools
import json
import re
import secrets
from collections.abc import Callable
from typing import Any

from minisgl.core.tools import INVALID_JSON
from minisgl.text.formats import Frame, ToolFormat
from minisgl.text.templates.tool_messages import in_order_of_calls, result_as_user_message, with_instructions

Message = dict[str, Any]

_ARGUMENTS, _PREFACE = '{"made_up_key":1}', "made_up_preface"  # looked for in what a template renders


class CallHistory:
    def __init__(
        self, form: ToolFormat | None, shows_tools: bool, probe: Callable[[list[Message]], str | None]
    ) -> None:
        """`form` is the template's format. `probe` renders a conversation, or returns None for a refusal."""
        self.format, self.frame = form, form.frame if form else None
        self.sorts_results = bool(form and (form.frame or (form.tags and form.tags.typed)))
        self.writes_calls = self.takes_text = self.moves_prefaces = False
        if self.frame and self.frame.quote:
            prompt = probe(_sample({})) or ""
            self.moves_prefaces = prompt.find(_PREFACE) > prompt.find("made_up_call") >= 0
        elif self.frame:
            self.writes_calls = not shows_tools
            self.takes_text = self.writes_calls or _ARGUMENTS in (probe(_sample(_ARGUMENTS)) or "")

    def fit(self, messages: list[Message], tools: list[Message]) -> tuple[list[Message], list[Message]]:
        """Return the messages and the tools to give to the template."""
        if self.sorts_results:
            messages = _with_results_in_order(messages, needs_calls=bool(self.frame and self.frame.quote))
        if self.frame and self.frame.id_prefix:
            messages = _with_numbered_ids(messages, self.frame.id_prefix)
        if self.format and self.frame and self.writes_calls:
            return _with_tools_as_text(messages, tools, self.format, self.frame), []
        return messages, tools

    def render(self, messages: list[Message], template: Callable[[list[Message]], str]) -> str:
        """Render messages so that a reply's text stays before its calls, where the model wrote it.

        Gemma 4's template would put it after their results and end the turn, so that no reply could follow.
        So the text is taken out, the first call's name gets a random mark, and the text goes back in there.
        """
        if not (self.format and self.frame and self.moves_prefaces):
            return template(messages)
        mark = secrets.token_hex(8)
        prompt = template([_with_mark_for_text(one, f"{mark}{at}_") for at, one in enumerate(messages)])
        call_start = re.escape(self.format.open + "".join(self.frame.before_name))
        return re.sub(
            f"({call_start})?{mark}([0-9]+)_",  # a result repeats the name
            lambda found: messages[int(found[2])]["content"] + found[1] if found[1] else "",
            prompt,
        )


def with_argument_text(message: Message, given: Message) -> Message:
    """Give a message's calls their arguments as JSON text, where possible as the client has `given` it."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call, original in zip(message["tool_calls"], given["tool_calls"], strict=True):
        text, arguments = original["function"].get("arguments"), call["function"]["arguments"]
        # Escapes of that kind come from a client that wrote the JSON again, and not from the model.
        if not (arguments and isinstance(text, str)) or INVALID_JSON in arguments or "\\u" in text:
            text = json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls}


def _with_results_in_order(messages: list[Message], needs_calls: bool) -> list[Message]:
    """Sort results as their calls are. `needs_calls` says that the template drops those that follow none."""
    ordered: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if are_results and ordered else ()
        is_dropped, placed = are_results and needs_calls and not calls, in_order_of_calls(run, calls)
        ordered += map(result_as_user_message, placed) if is_dropped else placed
    return ordered


def _with_numbered_ids(messages: list[Message], prefix: str) -> list[Message]:
    """Give calls and results ids like `functions.f:0`, since Kimi reads a call's name in its id.

    An id of that form stays. Any other gets the call's place in the conversation as its number.
    """
    numbers, fitted = itertools.count(), []
    unanswered: list[tuple[Any, str]] = []  # the last calls' ids, as given and as fitted
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = [(call.get("id"), _numbered_id(call, prefix, next(numbers))) for call in calls]
            calls = [call | {"id": new} for call, (_, new) in zip(calls, unanswered, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            at = next((at for at, (old, _) in enumerate(unanswered) if old == message.get("tool_call_id")), 0)
            message = message | {"tool_call_id": unanswered.pop(at)[1]}
        fitted.append(message)
    return fitted


def _with_tools_as_text(
    messages: list[Message], tools: list[Message], form: ToolFormat, frame: Frame
) -> list[Message]:
    """Write tools and calls into the content, in the model's own syntax. Arguments must be text.

    DeepSeek's templates show results, but no tools, and most of them drop or garble some calls.
    """
    plain = []
    for message in messages:
        functions = [call["function"] for call in message.get("tool_calls", ())]
        # The templates cut content at </think>, and JSON has another way to write it.
        calls = [(one["name"], one["arguments"].replace("</think>", r"<\/think>")) for one in functions]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        plain.append(
            rest | {"content": message["content"] + _block(form, frame, calls)} if calls else message
        )
    if not tools:
        return plain
    entries = "".join(
        f"\n### {one['name']}\nDescription: {one['description']}\n\n"
        f"Parameters: {json.dumps(one['parameters'], ensure_ascii=False)}\n"
        for one in (tool["function"] for tool in tools)
    )
    example = _block(form, frame, [("tool_call_name", "tool_call_arguments")])
    instructions = (
        f"## Tools\nYou have access to the following tools:\n{entries}\n"
        f"Call a tool in exactly this form, with JSON arguments that fit its parameters:\n{example}\n"
    )
    return with_instructions(plain, instructions, knows_system=True)


def _with_mark_for_text(message: Message, mark: str) -> Message:
    if not (message.get("tool_calls") and message["content"]):
        return message
    first, *later = message["tool_calls"]
    function = first["function"] | {"name": mark + first["function"]["name"]}
    return message | {"content": "", "tool_calls": [first | {"function": function}, *later]}


def _sample(arguments: Any) -> list[Message]:
    call = {"id": "1", "type": "function", "function": {"name": "made_up_call", "arguments": arguments}}
    return [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": _PREFACE, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Done"},
    ]


def _numbered_id(call: Message, prefix: str, number: int) -> str:
    start, given = f"{prefix}{call['function']['name']}:", str(call.get("id"))
    return given if re.fullmatch(f"{re.escape(start)}[0-9]+", given) else f"{start}{number}"


def _block(form: ToolFormat, frame: Frame, calls: list[tuple[str, str]]) -> str:
    written = (
        "".join((*frame.before_name, name, *frame.before_arguments, arguments, *frame.after_arguments))
        for name, arguments in calls
    )
    return form.open + (frame.separator or "").join(written) + form.close
