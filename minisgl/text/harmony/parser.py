"""Splits one choice's Harmony messages into reasoning, content and tool calls.

Control tokens arrive apart from the text, so a model can write about `<|end|>` without ending its message.
"""

import re

from minisgl.core.messages import TextOutput
from minisgl.core.parser_settings import ParserSettings
from minisgl.text.grammars.schemas import MAX_NAME_LENGTH, TOOL_NAME
from minisgl.text.harmony.syntax import CALL, CHANNEL, CONSTRAIN, END, MESSAGE, NAMESPACE, RETURN, START
from minisgl.text.parsers.call_pieces import CallPieces
from minisgl.text.parsers.cursor import Cursor, Sink, Wait
from minisgl.text.parsers.json_repair import JsonRepair

_MAX_HEADER = MAX_NAME_LENGTH + 96  # characters
_FIRST_WORDS = ("to=", "assistant")  # of a header that no control token has opened
_AFTER_ARGUMENTS = re.compile(r"[\s}\]]+")  # closing brackets too many; any other text is kept
_RECIPIENT = re.compile(rf"\bto=({TOOL_NAME.pattern})")
_IN_ANALYSIS = re.compile(rf"{re.escape(CHANNEL)}\s*analysis")
_CONTROL = re.compile("|".join(map(re.escape, (START, CHANNEL, CONSTRAIN))))
_HEADER_WORDS = re.compile(
    rf"(\s|{_CONTROL.pattern}|{_RECIPIENT.pattern}|(assistant|analysis|commentary|final|json|code)\b)*"
)


class HarmonyParser:
    def __init__(self, settings: ParserSettings) -> None:
        self.settings = settings
        self.reasoning, self.content = _Paragraphs(), _Paragraphs()
        self.calls = CallPieces(None, settings, [])
        self.header = ""
        self.body: tuple[Cursor, Wait[None]] | None = None  # None in a header
        if settings.open_channel:
            self._begin_body(CHANNEL + settings.open_channel)

    def control(self, token: str) -> None:
        """Take one of Harmony's control tokens."""
        if token in (END, RETURN, CALL):
            self._end_message(is_cut_off=False)
        elif token == MESSAGE:
            if not self.body:
                self._begin_body(self.header)
        elif not self.body:
            self.header += token
        elif token != CONSTRAIN:  # the model left out `<|end|>`
            self._end_message(is_cut_off=False)
            self.header = token

    def header_text(self, text: str) -> str:
        """Take any text that belongs to a header, and return the rest, which is for `body_text`."""
        if self.body:
            return text
        self.header += text
        begun = self.header.lstrip()
        may_be_header = _CONTROL.match(begun) or any(
            word.startswith(begun[: len(word)]) for word in _FIRST_WORDS
        )
        if not may_be_header:  # the model left it out
            text = self.header
            self._begin_body("")
            return text
        return self._end_unmarked_header() if len(self.header) > _MAX_HEADER else ""

    def body_text(self, text: str) -> None:
        if text:
            self._feed(text, is_last=False, is_cut_off=False)

    def part(self, output: TextOutput) -> None:
        """Move all that has been parsed since the last output into this one."""
        if output.finish_reason:
            self._end_message(output.finish_reason != "stop" or isinstance(output.matched_stop, str))
        output.text, output.reasoning = self.content.take(), self.reasoning.take()
        output.tool_calls, self.calls.unsent = self.calls.unsent or None, []

    def _begin_body(self, header: str) -> None:
        cursor = Cursor()
        self.header, self.body = "", (cursor, self._read_body(cursor, header))

    def _end_unmarked_header(self) -> str:
        """Begin the body of a message that lacks `<|message|>`. Returns the text after the header's words."""
        header, words = self.header, _HEADER_WORDS.match(self.header)
        assert words
        self._begin_body(words[0])
        return _CONTROL.sub("", header[words.end() :])

    def _end_message(self, is_cut_off: bool) -> None:
        if not self.body and not is_cut_off:
            self.body_text(self._end_unmarked_header())
        self._feed("", is_last=True, is_cut_off=is_cut_off)
        self.header, self.body = "", None

    def _feed(self, text: str, is_last: bool, is_cut_off: bool) -> None:
        if self.body:
            cursor, steps = self.body
            cursor.feed(text, is_last, is_cut_off)
            next(steps, None)

    def _read_body(self, cursor: Cursor, header: str) -> Wait[None]:
        space = ""
        # The recipient alone makes a call: gpt-oss also calls from the analysis channel.
        if name := self._tool(header):
            space = yield from cursor.run()
            if (yield from cursor.at_cut()):
                return
            if (yield from cursor.at_end()):
                self.calls.begin(name)
                self.calls.add_arguments("{}")
                return
            if (yield from cursor.peek("{")):
                self.calls.begin(name)
                yield from JsonRepair(cursor, self.calls.add_arguments, ()).value()
                yield from cursor.run(_AFTER_ARGUMENTS)
                space = ""
        is_reasoning = self.settings.reasoning_parser and _IN_ANALYSIS.search(header)
        sink = (self.reasoning if is_reasoning else self.content).begin()
        sink(space)
        yield from cursor.rest(sink)

    def _tool(self, header: str) -> str | None:
        """The offered tool that a message is addressed to, if any."""
        recipient = found[1] if (found := _RECIPIENT.search(header)) else ""
        names = (recipient.removeprefix(NAMESPACE), recipient)
        return next((name for name in names if name in self.settings.tools), None)


class _Paragraphs:
    """The bodies of several messages, joined by blank lines."""

    def __init__(self) -> None:
        self.unsent = ""
        self.has_text = False
        self.separator = ""  # sent only once text follows it

    def begin(self) -> Sink:
        """Returns the sink for the next body."""
        self.separator = "\n\n" if self.has_text else ""
        return self._add

    def take(self) -> str:
        text, self.unsent = self.unsent, ""
        return text

    def _add(self, text: str) -> None:
        if text:
            self.unsent += self.separator + text
            self.separator, self.has_text = "", True
