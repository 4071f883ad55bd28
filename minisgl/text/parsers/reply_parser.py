"""Splits one choice's streamed text into reasoning, content and tool calls."""

import re

from minisgl.core.messages import TextOutput
from minisgl.core.parser_settings import ParserSettings
from minisgl.core.tools import ToolCall
from minisgl.text.formats import REASONING_FORMATS, TOOL_FORMATS, ReasoningFormat
from minisgl.text.parsers.call_parser import CallParser
from minisgl.text.parsers.cursor import Cursor, Sink, Wait

_LINE_BREAKS = re.compile(r"\n*")
_BARE_CALL = '{"name":'  # how a call starts in a format that has no opening marker


class ReplyParser:
    def __init__(self, settings: ParserSettings) -> None:
        self.cursor = Cursor()
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self.calls: list[ToolCall] = []
        self.steps = self._parse(settings)

    def part(self, output: TextOutput) -> None:
        """Parse the next output in place: `text` keeps only content, and the rest moves to its own fields."""
        is_last = output.finish_reason is not None
        self.cursor.feed(output.text, is_last, is_cut_off=is_last and output.finish_reason != "stop")
        next(self.steps, None)
        output.text, output.reasoning = "".join(self.content), "".join(self.reasoning)
        output.tool_calls = self.calls.copy() or None
        self.content.clear()
        self.reasoning.clear()
        self.calls.clear()

    def _parse(self, settings: ParserSettings) -> Wait[None]:
        space = ""
        if settings.reasoning_parser:
            markers = REASONING_FORMATS[settings.reasoning_parser]
            read = self._reasoning if markers.separates else self._inline_reasoning
            space = yield from read(markers, settings)
        if settings.tool_parser:
            yield from CallParser(self.cursor, settings, self.content.append, self.calls).parse(space)
        else:
            self.content.append(space)
            yield from self.cursor.rest(self.content.append)

    def _reasoning(self, markers: ReasoningFormat, settings: ParserSettings) -> Wait[str]:
        """Parse any reasoning at the start. If there is none, returns the whitespace that was consumed."""
        cursor = self.cursor
        space = yield from cursor.run(_LINE_BREAKS) if settings.in_reasoning else cursor.run()
        if (yield from cursor.accept(markers.open)):
            space = yield from cursor.run(_LINE_BREAKS)
        elif not settings.in_reasoning:
            return space
        self.reasoning.append("" if markers.trims else space)
        closings = ("\n" + markers.close, markers.close) if markers.trims else (markers.close,)
        yield from self._thought(self.reasoning.append, closings, settings)
        yield from cursor.accept("\n")
        yield from cursor.accept(markers.close)
        yield from cursor.run(_LINE_BREAKS)
        return ""

    def _inline_reasoning(self, markers: ReasoningFormat, settings: ParserSettings) -> Wait[str]:
        """Like `_reasoning`, but the reasoning and its markers stay in the content."""
        space = yield from self.cursor.run()
        if not settings.in_reasoning and not (yield from self.cursor.peek(markers.open)):
            return space
        self.content.append(space)
        yield from self._thought(self.content.append, (markers.close,), settings)
        return ""

    def _thought(self, sink: Sink, closings: tuple[str, ...], settings: ParserSettings) -> Wait[None]:
        """Read reasoning up to its closing marker, or up to its first call if the model never closes it."""
        cursor = self.cursor
        if not settings.tool_parser:
            yield from cursor.until(sink, *closings)
            return
        opening = TOOL_FORMATS[settings.tool_parser].open or _BARE_CALL
        while (yield from cursor.until(sink, *closings, opening)) and (yield from cursor.peek(opening)):
            if (yield from self._is_at_call(settings)):
                # It is a real call only if the reasoning is never closed, which shows only at the end.
                held: list[str] = []
                if (yield from cursor.until(held.append, *closings)) or cursor.is_cut_off:
                    sink("".join(held))
                else:
                    cursor.unread("".join(held))
                return
            yield from cursor.accept(opening)
            sink(opening)

    def _is_at_call(self, settings: ParserSettings) -> Wait[bool]:
        """Whether a tool call begins here. Consumes nothing."""
        calls: list[ToolCall] = []
        trial = Cursor()
        steps = CallParser(trial, settings, lambda _: None, calls).block()
        pieces: list[str] = []
        is_reading = True
        while is_reading and not calls:
            pieces.append(piece := (yield from self.cursor.some(64)))
            trial.feed(piece, is_last=not piece, is_cut_off=False)
            is_reading = next(steps, False) is None
        self.cursor.unread("".join(pieces))
        return bool(calls)
