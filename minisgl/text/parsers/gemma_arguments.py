"""Converts Gemma 4's arguments to JSON as they stream.

They differ from JSON in two ways: keys are bare, and a string is raw text between two quote tokens.
"""

import re
from collections.abc import Collection

from minisgl.text.formats import ToolFormat
from minisgl.text.parsers.cursor import Cursor, Sink, Wait
from minisgl.text.parsers.json_repair import NOT_JSON, PYTHON_LITERALS, JsonRepair, decoded, escaped

_KEY_AND_SCALAR = re.compile(r'[^\n,{}\[\]<"]+')


class GemmaArguments(JsonRepair):
    def __init__(
        self, cursor: Cursor, sink: Sink, form: ToolFormat, quote: str, parameters: Collection[str]
    ) -> None:
        super().__init__(cursor, sink, (form.open, form.close))
        self.quote, self.call_end = quote, "}" + form.close
        self.parameters = parameters

    def _is_left_open(self) -> Wait[bool]:
        return not (yield from self.cursor.peek(self.quote)) and (yield from super()._is_left_open())

    def _bare_key(self) -> Wait[str]:
        """Read a key, which may hold colons, as `test:unit` does. So may a string that lacks its quotes."""
        text = yield from self.cursor.run(_KEY_AND_SCALAR)
        key = text.partition(":")[0]
        longest, _, value = text.rpartition(":")
        known = self.parameters if len(self.closers) == 1 else ()
        word = PYTHON_LITERALS.get(value.strip(), value.strip())
        is_before_value = not word or (key.rstrip() not in known and decoded(word) is not NOT_JSON)
        if longest and (is_before_value or longest in known):
            key = longest
        self.cursor.unread(text[len(key) :])
        return key.rstrip()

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
