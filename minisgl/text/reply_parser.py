"""Parts one choice's text into reasoning, content and tool calls, as it comes."""

import re

from minisgl.core.messages import TextOutput
from minisgl.core.reading import Reading
from minisgl.core.tools import ToolCall
from minisgl.text.call_parser import CallParser
from minisgl.text.cursor import Cursor, Wait
from minisgl.text.formats import REASONING_FORMATS, ReasoningFormat

_LINE_BREAKS = re.compile(r"\n*")


class ReplyParser:
    def __init__(self, reading: Reading) -> None:
        self.cursor = Cursor()
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self.calls: list[ToolCall] = []
        self.steps = self._parse(reading)

    def part(self, output: TextOutput) -> None:
        """Leaves only content in `output.text`, and moves the rest to its own fields."""
        self.cursor.feed(output.text, is_last=output.finish_reason is not None)
        next(self.steps, None)
        output.text, output.reasoning = "".join(self.content), "".join(self.reasoning)
        output.tool_calls = self.calls.copy() or None
        self.content.clear()
        self.reasoning.clear()
        self.calls.clear()

    def _parse(self, reading: Reading) -> Wait[None]:
        space = ""
        if reading.reasoning_parser:
            space = yield from self._reasoning(REASONING_FORMATS[reading.reasoning_parser], reading)
        if reading.tool_parser:
            yield from CallParser(self.cursor, reading, self.content.append, self.calls).parse(space)
        else:
            self.content.append(space)
            yield from self.cursor.rest(self.content.append)

    def _reasoning(self, markers: ReasoningFormat, reading: Reading) -> Wait[str]:
        """Returns the whitespace that it has read, if the reply has no reasoning."""
        cursor = self.cursor
        space = yield from cursor.run(_LINE_BREAKS) if reading.in_reasoning else cursor.run()
        if not (yield from cursor.accept(markers.open)) and not reading.in_reasoning:
            return space
        yield from cursor.run(_LINE_BREAKS)
        yield from cursor.until(self.reasoning.append, "\n" + markers.close, markers.close)
        yield from cursor.accept("\n")
        yield from cursor.accept(markers.close)
        yield from cursor.run(_LINE_BREAKS)
        return ""
