"""Renders a conversation into prompt text with the model's Jinja chat template."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from minisgl.core import RequestError, StartupError
from minisgl.core.errors import one_line
from minisgl.core.messages import Chat
from minisgl.core.tools import Tool
from minisgl.text.formats import DSML, REASONING_SIGNS, TOOL_FORMATS, TOOL_SIGNS
from minisgl.text.templates.call_history import CallHistory, with_argument_text
from minisgl.text.templates.efforts import effort_substitutes
from minisgl.text.templates.past_reasoning import ThinkingStyle
from minisgl.text.templates.plain_messages import plain_messages
from minisgl.text.templates.tool_messages import (
    as_plain_text,
    described,
    one_call_each,
    past_calls,
    with_short_ids,
)
from minisgl.text.templates.turn_order import TurnOrder

_Objects = list[dict[str, Any]]

_MARK = "made_up_name"  # looked for in what a template renders


class ChatTemplate:
    """A chat template, which transformers renders in Jinja's sandbox.

    At start-up it is probed with sample conversations, to learn which roles and tool features it supports.
    Each request's messages are then adapted to those.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, override: str | None, tool_parser: str = "auto"
    ) -> None:
        """`override` and `tool_parser` are the values of --chat-template and --tool-call-parser."""
        self.tokenizer = tokenizer
        source = tokenizer.chat_template
        for_tools = source.get("tool_use") if isinstance(source, dict) and not override else None
        source = source.get("default") if isinstance(source, dict) else source
        # transformers keeps the byte order mark of a chat_template.jinja, which would start every prompt.
        self.source: str | None = source and source.removeprefix("\ufeff")
        if override:
            self.source = _read_template(override)
            self._check_syntax()
        added = tokenizer.get_added_vocab()
        if not self.source and (DSML in added or tool_parser == "deepseek_v32"):
            self.source = Path(__file__).with_name("deepseek_v32.jinja").read_text(encoding="utf-8")
        self.tool_source: str | None = for_tools or self.source
        self.needs_parts = False  # as SmolVLM's first templates do, which drop content that is a string
        plain = {"role": "user", "content": _MARK}
        if _MARK not in (self._try([plain]) or ""):
            self.needs_parts = _MARK in (self._try([_with_parts(plain)]) or "")
        self.knows_tools = self._shows_tools()
        self.tool_parser = _recognized(self.tool_source, TOOL_SIGNS)
        form = TOOL_FORMATS.get(self.tool_parser or "")
        # DeepSeek's templates show no tools. Its distilled models have the same ones, but not the tokens.
        if not self.knows_tools and not (form and form.frame and form.open in added):
            self.tool_parser = None
        is_chosen = tool_parser in ("auto", self.tool_parser) or self.knows_tools
        self.history = CallHistory(
            form if self.tool_parser and is_chosen else None,
            self.knows_tools,
            lambda messages: self._try(messages, Tool(_MARK)),
        )
        self.takes_one_call = self._renders_calls(1) and not self._renders_calls(2)
        self.needs_short_ids = self._renders_calls(1) and not self._renders_calls(1, id_length=24)
        self.drops_calls = {offered: self._drops_calls(offered) for offered in (False, True)}
        self.knows_system = _MARK in (
            self._try([{"role": "system", "content": _MARK}, {"role": "user", "content": "Hi"}]) or ""
        )
        self.reasoning_parser = _recognized(self.source, REASONING_SIGNS)
        is_mistral = self.reasoning_parser == "mistral" or "[THINK]" in added
        self.thinking_style: ThinkingStyle = "[THINK]" if is_mistral else "<think>"
        self.knows_developer = bool(re.search(r"""["']developer["']""", self.source or ""))
        knows_results = self.knows_tools or self.history.writes_calls
        roles = ["system", *["developer"] * self.knows_developer, *["tool"] * knows_results]
        self.order = TurnOrder(self._try_history, roles)
        self.tool_order = self.order
        if self.knows_tools:
            self.tool_order = TurnOrder(lambda messages: self._try_history(messages, Tool(_MARK)), roles)
        self.efforts = effort_substitutes(self._takes_effort)
        question = [{"role": "user", "content": "Hi"}]
        on, off = (self._try(question, thinking=value, add_generation_prompt=True) for value in (True, False))
        self.reads_thinking = on != off  # DeepSeek's and Kimi's name for `enable_thinking`
        # These would steer transformers, not the template. Kimi's own method names template variables too.
        self.reserved = {
            *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
            "messages",
        }
        self.reserved -= {"documents", "kwargs"}

    def render(
        self, chat: Chat, with_images: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    ) -> str:
        """`with_images` has the last say on each message, to turn the markers of images into parts."""
        if not self.source:
            raise RequestError(
                "this model has no chat template; give one with --chat-template, or use /v1/completions",
                "messages",
            )
        messages = plain_messages(chat, self.knows_developer, self.thinking_style, self.history.takes_text)
        kwargs = {key: value for key, value in chat.template_kwargs.items() if value is not None}
        if refused := sorted(self.reserved.intersection(kwargs)):
            raise RequestError(f"chat_template_kwargs may not set {refused[0]}", "chat_template_kwargs")
        if isinstance(effort := kwargs.get("reasoning_effort"), str):
            kwargs["reasoning_effort"] = self.efforts.get(effort, effort)
        if self.reads_thinking and "enable_thinking" in kwargs:
            kwargs.setdefault("thinking", bool(kwargs["enable_thinking"]))
        tools = [described(tool) for tool in chat.tools.tools] if chat.tools else []
        if tools and kwargs.get("xml_tools"):  # SmolLM3's template would show only the one list
            raise RequestError(
                "chat_template_kwargs may not set xml_tools beside tools", "chat_template_kwargs"
            )
        try:
            if not self.history.writes_calls:
                messages, tools = self._with_all_shown(messages, tools)
            messages, tools = self.history.fit(messages, tools)
            messages = (self.tool_order if tools else self.order).arrange(messages)
            if self.needs_short_ids:
                messages = [with_short_ids(message) for message in messages]
            if self.takes_one_call:
                messages = one_call_each(messages)
            if with_images:
                messages = list(map(with_images, messages))
            if self.needs_parts:
                messages = list(map(_with_parts, messages))
            render = functools.partial(
                self.tokenizer.apply_chat_template,
                tools=[*tools] or None,
                chat_template=self.tool_source if tools else self.source,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **kwargs,
            )
            return self.history.render(messages, render)
        except Exception as error:  # a template can fail in any way that Python can
            raise RequestError(
                f"the chat template refused the messages: {one_line(error)}", "messages"
            ) from None

    def render_image_part(self) -> str:
        """The prompt for a user's message of one image, or "" if the template refuses that."""
        return self._try([{"role": "user", "content": [{"type": "image"}]}]) or ""

    def _with_all_shown(self, messages: _Objects, tools: _Objects) -> tuple[_Objects, _Objects]:
        """Write into the messages whatever the template would leave out of tools, past calls and results."""
        # A system message may replace the template's own header, tools and all, as in SmolLM3's.
        system = [message for message in messages[:1] if message["role"] == "system"]
        if tools and not (self.knows_tools and (not system or self._shows_tools(*system))):
            return as_plain_text(messages, tools, self.knows_system), []
        has_calls = any("tool_calls" in message for message in messages)
        if has_calls and (not self.knows_tools or self.drops_calls[bool(tools)]):
            return as_plain_text(messages, [], self.knows_system), tools
        return messages, tools

    def _drops_calls(self, offered: bool) -> bool:
        """Whether a past call leaves no trace in the prompt, where tools are offered or where none is."""
        question, reply, result = _called(1)
        without = {"role": "assistant", "content": reply["content"]}
        tool = Tool(_MARK) if offered else None
        prompt, other = (self._try_history([question, one, result], tool) for one in (reply, without))
        return prompt is not None and prompt == other

    def _shows_tools(self, *before: dict[str, Any]) -> bool:
        if not re.search(r"\btools\b", self.tool_source or ""):
            return False
        # The word may be mere prose. A template that refuses this conversation may take real ones.
        prompt = self._try([*before, {"role": "user", "content": "Hi"}], Tool(_MARK))
        return prompt is None or _MARK in prompt

    def _renders_calls(self, count: int, id_length: int = 9) -> bool:
        return self._try_history(_called(count, id_length), Tool(_MARK)) is not None

    def _takes_effort(self, effort: str) -> bool:
        question = [{"role": "user", "content": "Hi"}]
        return self._try(question, reasoning_effort=effort, enable_thinking=True) is not None

    def _try_history(self, messages: list[dict[str, Any]], tool: Tool | None = None) -> str | None:
        """Like `_try`, with the calls' arguments in the form that the template takes."""
        return self._try(
            [with_argument_text(one, one) for one in messages] if self.history.takes_text else messages, tool
        )

    def _try(self, messages: list[dict[str, Any]], tool: Tool | None = None, **kwargs: Any) -> str | None:
        """Render a probe conversation, or return None if the template refuses it."""
        try:
            return self.tokenizer.apply_chat_template(
                list(map(_with_parts, messages)) if self.needs_parts else messages,
                tools=[described(tool)] if tool else None,
                chat_template=self.tool_source if tool else self.source,
                tokenize=False,
                **kwargs,
            )
        except Exception:
            return None

    def _check_syntax(self) -> None:
        try:
            self.tokenizer.apply_chat_template([{"role": "user", "content": ""}], chat_template=self.source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"--chat-template is not valid Jinja: line {error.lineno}: {error}") from None
        except Exception:  # it compiled, and may well refuse this made-up conversation
            return


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    text = message["content"]
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def _called(count: int, id_length: int = 9) -> _Objects:
    """Build a probe conversation in which the assistant has made calls, and got their results."""
    ids = [str(index).zfill(id_length) for index in range(count)]
    calls = past_calls([{"id": id, "function": {"name": _MARK}} for id in ids], "")
    results = [{"role": "tool", "tool_call_id": id, "content": "Done"} for id in ids]
    return [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        *results,
    ]


def _recognized(template: str | None, signs: tuple[tuple[str, ...], ...]) -> str | None:
    return next((name for *texts, name in signs if all(text in (template or "") for text in texts)), None)


def _read_template(given: str) -> str:
    path = os.path.expanduser(given)
    if os.path.isfile(path):
        try:
            return Path(path).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise StartupError(f"--chat-template: can't read {path}: {one_line(error)}") from None
    if "{{" not in given and "{%" not in given:
        raise StartupError(f"--chat-template takes a Jinja file or a Jinja string; {given!r} is neither")
    return given
