"""Renders a conversation with gpt-oss's chat template, without losing what that template can't take.

It shows only a message's first call and the first system message, names each result after the last call,
quotes results as JSON strings, and refuses content beside reasoning and a call. So the messages are
rearranged, and where that is not enough it gets a placeholder, which is replaced in the rendered text.
"""

import itertools
import re
import secrets
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from minisgl.core import RequestError
from minisgl.core.messages import SYSTEM_ROLES, Chat
from minisgl.text.harmony.syntax import (
    ANALYSIS,
    ASSISTANT,
    CHANNEL,
    COMMENTARY,
    END,
    FINAL,
    MESSAGE,
    NO_REASONING,
    START,
)
from minisgl.text.harmony.tool_schemas import fitted_tool
from minisgl.text.templates.chat_template import ChatTemplate
from minisgl.text.templates.efforts import effort_substitutes
from minisgl.text.templates.plain_messages import plain_messages
from minisgl.text.templates.tool_messages import result_as_user_message

Message = dict[str, Any]

_EFFORTS = ("low", "medium", "high")  # the template would write any other too, which the model never saw


def render(template: ChatTemplate, chat: Chat) -> str:
    if chat.tools and not template.knows_tools:
        raise RequestError("this model's chat template shows no tools", "tools")
    messages = plain_messages(chat, knows_developer=True, style="<think>")
    variables, thinks = _with_known_effort(chat)
    begun = ""
    if chat.continue_final_message:
        # The template would close the message, and drop the reasoning of the tool loop before it.
        if messages and messages[-1]["role"] == "assistant":
            begun = _begun(messages.pop())
        else:
            raise RequestError("continue_final_message needs an assistant's message last", "messages")
    placeholders = _Placeholders()
    fitted = Chat(
        list(_fitted(messages, placeholders)) or [{"role": "system", "content": ""}],
        variables,
        chat.add_generation_prompt or chat.continue_final_message,
        tools=chat.tools and replace(chat.tools, tools=[*map(fitted_tool, chat.tools.tools)]),
    )
    text = placeholders.replaced(template.render(fitted))
    if not text.endswith(ASSISTANT):
        return text + begun.rpartition(MESSAGE)[2]
    if begun or thinks:
        return text + begun
    may_call = chat.tools and chat.tools.choice != "none"
    return text + NO_REASONING + ("" if may_call else FINAL)


def _with_known_effort(chat: Chat) -> tuple[dict[str, Any], bool]:
    """Return the template's variables with an effort that the model knows, and whether it is to reason."""
    variables = chat.template_kwargs
    effort, is_off = variables.get("reasoning_effort"), variables.get("enable_thinking") is False
    # The model was trained always to reason, so a mere default only keeps its reasoning short.
    thinks = effort != "none" and (not is_off or chat.thinking_off_by_default)
    if effort is None:
        return variables | {"reasoning_effort": "low"} if is_off else variables, thinks
    known = {"none": "low"} | effort_substitutes(_EFFORTS.__contains__) | {one: one for one in _EFFORTS}
    if not isinstance(effort, str) or effort not in known:
        message = (
            f"the reasoning effort must be none, minimal, low, medium, high, xhigh or max, not {effort!r:.40}"
        )
        raise RequestError(message, "reasoning_effort")
    return variables | {"reasoning_effort": known[effort]}, thinks


def _begun(message: Message) -> str:
    """Return the start of a reply, to be continued in its content or, if it has none, its reasoning."""
    if "tool_calls" in message:
        raise RequestError("a message with tool calls can't be continued", "messages")
    thought, content = message.get("thinking"), message["content"]
    if not content:
        return f"{ANALYSIS}{thought}" if thought else ""
    return (f"{ANALYSIS}{thought}{END}{ASSISTANT}" if thought else "") + FINAL + content


class _Replacement(NamedTuple):
    text: str = ""
    header: str = ""  # replaces that of the message that the placeholder is in
    before: str = ""  # goes before the first such message


class _Placeholders:
    def __init__(self) -> None:
        self.key = secrets.token_hex(8)  # letters and digits pass through any filter of a template
        self.replacements: list[_Replacement] = []

    def add(self, text: str = "", header: str = "", before: str = "") -> str:
        self.replacements.append(_Replacement(text, header, before))
        return f"{self.key}{len(self.replacements) - 1}x"

    def replaced(self, rendered: str) -> str:
        *parts, last = re.split(rf'"?{self.key}(\d+)x"?', rendered)
        pieces: list[str] = []
        for earlier, index in zip(parts[::2], map(int, parts[1::2]), strict=True):
            text, header, before = self.replacements[index]
            self.replacements[index] = _Replacement(text, header)
            closed, start, own_header = earlier.rpartition(START)
            pieces += closed, before, header or start + own_header, text
        return "".join([*pieces, last])


def _fitted(messages: list[Message], placeholders: _Placeholders) -> Iterator[Message]:
    leading = list(itertools.takewhile(lambda one: one["role"] in SYSTEM_ROLES, messages))
    if leading:
        yield {"role": "system", "content": "\n\n".join(one["content"] for one in leading)}
    last_call = None  # that the template would name a result after
    for message in _in_pairs(messages[len(leading) :]):
        role, content = message["role"], message["content"]
        if role == "assistant":
            last_call = message.get("tool_calls", [None])[0]
            yield _reply(message, placeholders)
        elif role == "tool" and last_call and message.get("tool_call_id") in (None, last_call.get("id")):
            yield message | {"content": placeholders.add(content)}
        elif role == "tool":  # its call has been cut from the history, or lies further back
            yield result_as_user_message(message)
        elif role in SYSTEM_ROLES:
            yield {"role": "user", "content": placeholders.add(content, f"{START}developer{MESSAGE}")}
        else:
            yield message


def _reply(message: Message, placeholders: _Placeholders) -> Message:
    if "tool_calls" in message and (content := message["content"]):
        [call] = message["tool_calls"]
        name = call["function"]["name"] + placeholders.add(before=f"{ASSISTANT}{COMMENTARY}{content}{END}")
        call = call | {"function": call["function"] | {"name": name}}
        message = message | {"content": "", "tool_calls": [call]}
    # The template refuses these, but the model may have spelled them out, and the conversation must go on.
    return message | {
        key: placeholders.add(text)
        for key in ("content", "reasoning_content", "thinking")
        if isinstance(text := message.get(key), str) and CHANNEL in text
    }


def _in_pairs(messages: list[Message]) -> Iterator[Message]:
    """Give each call a message of its own, followed by its results."""
    turns: list[list[Message]] = []
    waiting: dict[str, deque[list[Message]]] = {}  # the turns of calls without a result, by id
    for message in _with_preambles(messages):
        if "tool_calls" in message:
            for place, call in enumerate(message["tool_calls"]):
                own = {"role": "assistant", "content": ""} if place else message
                turns.append([own | {"tool_calls": [call]}])
                waiting.setdefault(str(call.get("id")), deque()).append(turns[-1])
        elif message["role"] == "tool" and waiting:
            # Some clients repeat ids, or leave them out. Then only the order says what belongs together.
            given = message.get("tool_call_id")
            key = next(iter(waiting)) if given is None or "None" in waiting else str(given)
            if key not in waiting:
                turns.append([message])
                continue
            turn = waiting[key].popleft()
            turn.append(message | {"tool_call_id": turn[0]["tool_calls"][0].get("id")})
            if not waiting[key]:
                del waiting[key]
        else:
            turns.append([message])
            if message["role"] == "assistant":  # it has answered without those results
                waiting.clear()
    return itertools.chain.from_iterable(turns)


def _with_preambles(messages: list[Message]) -> list[Message]:
    """Join an assistant's text to calls that follow it at once. Alone it would count as a final answer."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else {}
        if "tool_calls" in message and last.get("role") == "assistant" and "tool_calls" not in last:
            joined[-1] = message | {
                key: "\n\n".join(str(one[key]) for one in (last, message) if one.get(key))
                for key in ("content", "reasoning_content", "thinking")
            }
        else:
            joined.append(message)
    return joined
