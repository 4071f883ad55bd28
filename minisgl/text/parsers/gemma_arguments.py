"""Converts Gemma 4's arguments to JSON as they stream.

They differ from JSON in two ways: keys are bare, and a string is raw text between two quote tokens.
"""

import re
from collections.abc import Collection

from minisgl.text.formats import ToolFormat
from minisgl.text.parsers.cursor import Cursor, Sink, Wait
from minisgl.text.parsers.json_repair import JsonRepair, escaped

_BARE_KEY = re.compile(r'[^\n,:{}\[\]<"]+')


class GemmaArguments(JsonRepair):
    def __init__(
        self, cursor: Cursor, sink: Sink, form: ToolFormat, quote: str, parameters: Collection[str]
    ) -> None:
        super().__init__(cursor, sink, (form.open, form.close))
        self.quote, self.call_end = quote, "}" + form.close
        # Only the schema can tell that a colon is part of a key.
        self.keys_with_colons = sorted((key for key in parameters if ":" in key), key=len, reverse=True)

    def _is_left_open(self) -> Wait[bool]:
        return not (yield from self.cursor.peek(self.quote)) and (yield from super()._is_left_open())

    def _bare_key(self) -> Wait[str]:
        for key in self.keys_with_colons:
            if (yield from self.cursor.peek(key + ":")):
                yield from self.cursor.accept(key)
                return key
        return (yield from self.cursor.run(_BARE_KEY)).rstrip()

    def _string(self) -> Wait[bool]:
        cursor = self.cursor
        if not (yield from cursor.accept(self.quote)):
            return (yield from super()._string())
        self.sink('"')
        while (yield from cursor.until(lambda text: self.sink(escaped(text)), self.quote, self.call_end)):
            if (yield from cursor.accept(self.quote)):
                break
            yield from cursor.accept(self.call_end)
            if (yield from cursor.at_end()):  # the model forgot the closing quote
                cursor.unread(self.call_end)
                break
            self.sink(escaped(self.call_end))
        else:
            if cursor.is_cut_off:
                return True
        self.sink('"')
        return True
