"""Reads a tool call that is a name and then its arguments, as DeepSeek V3, Kimi and Gemma 4 write it."""

import re
from collections.abc import Collection, Mapping

from minisgl.text.formats import Frame, ToolFormat
from minisgl.text.grammars.schemas import TOOL_NAME
from minisgl.text.parsers.call_pieces import CallPieces
from minisgl.text.parsers.cursor import Cursor, Wait
from minisgl.text.parsers.gemma_arguments import GemmaArguments
from minisgl.text.parsers.json_calls import JsonCalls

_NUMBERED = re.compile(r"(.+):([0-9]{1,9})")


class FramedCalls:
    def __init__(
        self,
        cursor: Cursor,
        form: ToolFormat,
        frame: Frame,
        tools: Mapping[str, Collection[str]],
        calls: CallPieces,
    ) -> None:
        self.cursor, self.format, self.frame, self.tools, self.calls = cursor, form, frame, tools, calls
        self.json = JsonCalls(cursor, form, tools, calls)
        self.ids: set[str] = set()

    def read(self) -> Wait[bool]:
        """Parse one call. Returns whether it is one."""
        cursor, frame = self.cursor, self.frame
        if not (yield from self._skip(frame.before_name)):
            return False
        name, call_id = (yield from cursor.run(TOOL_NAME)), ""
        if frame.id_prefix:
            name, call_id = self._name_and_id(name)
        if name not in self.tools:
            return False
        yield from self._skip(frame.before_arguments)
        if (yield from cursor.peek(*frame.after_arguments[-1:], self.format.close)):
            self.calls.begin(name, call_id)
            self.calls.add_arguments("{}")
        elif frame.quote and (yield from cursor.peek("{")):
            self.calls.begin(name)
            yield from GemmaArguments(
                cursor, self.calls.add_arguments, self.format, frame.quote, self.tools[name]
            ).value()
        elif not (yield from self.json.arguments(name, call_id)):
            return False
        for marker in filter(str.strip, frame.after_arguments):
            yield from cursor.run()
            yield from cursor.accept_closing(marker)
        return True

    def _skip(self, markers: tuple[str, ...]) -> Wait[bool]:
        """Consume these markers and any whitespace around them. Returns whether all were there."""
        has_all = True
        for marker in filter(str.strip, markers):
            yield from self.cursor.run()
            has_all &= yield from self.cursor.accept(marker)
        yield from self.cursor.run()
        return has_all

    def _name_and_id(self, written: str) -> tuple[str, str]:
        """Split Kimi's `functions.f:0`. An incomplete id is completed, and a repeated one renumbered."""
        prefix = self.frame.id_prefix
        name, number = written.removeprefix(prefix), self.calls.count
        if (match := _NUMBERED.fullmatch(name)) and match[1] in self.tools:
            name, number = match[1], int(match[2])
        while (call_id := f"{prefix}{name}:{number}") in self.ids:
            number += 1
        self.ids.add(call_id)
        return name, call_id
