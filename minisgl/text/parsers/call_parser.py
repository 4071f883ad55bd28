"""Separates streamed text into content and tool calls, with a reader for the format's kind of call.

Text counts as a call once it has named an offered tool and continued as the format requires. Until then it is
held back, and it becomes ordinary content if it turns out not to be a call. A call's arguments are always a
JSON object, unless the output is cut off inside them.
"""

from minisgl.core.parser_settings import ParserSettings
from minisgl.core.tools import ToolCall
from minisgl.text.formats import TOOL_FORMATS
from minisgl.text.parsers.call_pieces import CallPieces
from minisgl.text.parsers.cursor import Cursor, Sink, Wait
from minisgl.text.parsers.framed_calls import FramedCalls
from minisgl.text.parsers.json_calls import JsonCalls
from minisgl.text.parsers.tagged_calls import TaggedCalls


class CallParser:
    def __init__(
        self, cursor: Cursor, settings: ParserSettings, content: Sink, calls: list[ToolCall]
    ) -> None:
        """`calls` gets the pieces of calls, which the caller takes out of it as they come."""
        self.cursor, self.content = cursor, content
        self.format = form = TOOL_FORMATS[settings.tool_parser]
        self.calls = CallPieces(cursor, settings, calls)
        self.json = JsonCalls(cursor, form, settings.tools, self.calls)
        if form.frame:
            self.read_call = FramedCalls(cursor, form, form.frame, settings.tools, self.calls).read
        elif form.tags and not settings.json_calls:
            self.read_call = TaggedCalls(cursor, form, form.tags, settings.tools, self.calls).read
        else:
            self.read_call = self.json.read_marked if form.arguments_marker else self.json.read
        self.has_content = False
        self.held_space: list[str] = []

    def parse(self, space: str) -> Wait[None]:
        """Parse the rest of the output into content and calls. `space` is whitespace already consumed."""
        self._emit_content(space)
        cursor, opening = self.cursor, self.format.open
        while not opening or (yield from cursor.until(self._emit_content, opening)):
            cursor.record()
            yield from self.block()
            self._emit_content(cursor.stop_recording())
            if not opening:
                yield from cursor.rest(self._emit_content)
                break
        if not self.calls.count:
            self.content("".join(self.held_space))

    def block(self) -> Wait[None]:
        """Reads an opening marker and the calls behind it, as far as the text follows the format."""
        cursor, closing = self.cursor, self.format.close
        yield from cursor.accept(self.format.open)
        yield from cursor.run()
        is_list = self.format.arguments_marker and (yield from cursor.accept("["))
        closing = "]" if is_list else closing
        while True:
            yield from cursor.run()
            if not (yield from self.json.read() if is_list else self.read_call()):
                return
            yield from cursor.run()
            if closing and (yield from cursor.accept_closing(closing)):
                return
            yield from cursor.accept("," if is_list else ";")
            cursor.record()

    def _emit_content(self, text: str) -> None:
        """Emit content. Trailing whitespace is held until more text comes, since that around calls is
        dropped.
        """
        if words := text.rstrip():
            content = "".join(self.held_space) + words
            self.content(content.lstrip() if self.calls.count and not self.has_content else content)
            self.held_space, self.has_content = [], True
        self.held_space.append(text[len(words) :])
