"""Streaming JSON repair: reads one value as a model writes it, and emits valid JSON.

Valid JSON passes unchanged. What has been emitted is always the prefix of a valid value, so nothing ever has
to be taken back.
"""

import json
import re
from types import MappingProxyType
from typing import Any

import msgspec

from minisgl.text.parsers.cursor import Cursor, Sink, Wait

PYTHON_LITERALS = MappingProxyType({"True": "true", "False": "false", "None": "null"})
NOT_JSON = object()

_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BARE_KEY = re.compile(r'[^\s,:{}\[\]<"]+')
_BARE_VALUE = re.compile(r'[^\n,{}\[\]<"]+')
_VALID_TEXT = re.compile(r"""(?:[^"'\\\x00-\x1f]|\\["\\/bfnrt])++""")
_HEX = re.compile(r"[0-9a-fA-F]+")
_NOT_JSON_SPACE = re.compile(r"[^ \t\r\n]")


def escaped(text: str) -> str:
    """The text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def decoded(text: str) -> Any:
    """The value of a JSON text, or `NOT_JSON`."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return NOT_JSON


class JsonRepair:
    def __init__(self, cursor: Cursor, sink: Sink, markers: tuple[str, ...]) -> None:
        """`markers` may follow the value. Outside a string, they end one that was left open."""
        self.cursor, self.sink, self.markers = cursor, sink, markers
        self.closers: list[str] = []  # of the brackets that are open
        self.is_empty = False  # the innermost bracket holds nothing yet

    def value(self) -> Wait[None]:
        """Reads the value. It is left incomplete only if the reply is cut off inside it."""
        cursor = self.cursor
        yield from self._begin_value()
        while self.closers:
            space, after_comma = (yield from self._space()), " "
            while (yield from cursor.accept(",")):
                after_comma = yield from self._space()
            if (yield from cursor.at_cut()):
                return
            if (yield from cursor.accept(self.closers[-1])):
                self._close(space)
            elif "]" not in self.closers and (yield from cursor.accept("]")):
                continue  # one too many
            elif (yield from self._is_left_open()):
                self._close("")
            else:
                self.sink(space if self.is_empty else f"{space},{after_comma}")
                if self.closers[-1] == "}":
                    yield from self._key()
                yield from self._begin_value()

    def _is_left_open(self) -> Wait[bool]:
        """Whether what comes next shows that the model forgot to close the innermost bracket."""
        return (yield from self.cursor.at_end()) or (
            yield from self.cursor.peek("}", "]", "<", *self.markers)
        )

    def _close(self, space: str) -> None:
        self.sink(space + self.closers.pop())
        self.is_empty = False

    def _key(self) -> Wait[None]:
        cursor = self.cursor
        if not (yield from self._string()):
            self.sink(f'"{escaped((yield from self._bare_key()))}"')
        space = yield from self._space()
        yield from cursor.accept(":")
        self.sink(f"{space}:{(yield from self._space())}")

    def _bare_key(self) -> Wait[str]:
        return (yield from self.cursor.run(_BARE_KEY))

    def _begin_value(self) -> Wait[None]:
        """Reads a scalar, or the bracket that opens an object or an array."""
        cursor, self.is_empty = self.cursor, False
        for opener, closer in (("{", "}"), ("[", "]")):
            if not (yield from cursor.peek(*self.markers)) and (yield from cursor.accept(opener)):
                self.sink(opener)
                self.closers.append(closer)
                self.is_empty = True
                return
        if (yield from self._string()):
            return
        bare = yield from cursor.run(_BARE_VALUE)
        word = bare.rstrip()
        cursor.unread(bare[len(word) :])
        word = PYTHON_LITERALS.get(word, word)
        if _LITERAL.fullmatch(word) or (yield from cursor.at_cut()):
            self.sink(word)
        else:
            self.sink(f'"{escaped(word)}"' if word else "null")

    def _string(self) -> Wait[bool]:
        """Reads a string in either kind of quotes, if one comes next."""
        cursor = self.cursor
        quote = '"' if (yield from cursor.peek('"')) else "'"
        if not (yield from cursor.accept(quote)):
            return False
        self.sink('"')
        while True:
            yield from cursor.stream(self.sink, _VALID_TEXT)
            if not (char := (yield from cursor.some(1))):
                break
            if char == quote and (yield from self._is_after_string(quote)):
                self.sink('"')
                return True
            self.sink((yield from self._escape(quote)) if char == "\\" else escaped(char))
        self.sink("" if cursor.is_cut_off else '"')
        return True

    def _is_after_string(self, quote: str) -> Wait[bool]:
        """Whether the quote just read closes its string. If not, the model forgot to escape it."""
        cursor = self.cursor
        space = yield from cursor.run()
        followers = (*",:}]", *self.markers, *((quote,) if space else ()))
        is_after = (yield from cursor.at_end()) or (yield from cursor.peek(*followers))
        cursor.unread(space)
        return is_after

    def _escape(self, quote: str) -> Wait[str]:
        """Reads what follows a backslash. One that begins no escape of JSON was meant as text."""
        cursor = self.cursor
        if (char := (yield from cursor.some(1))) and char in '"\\/bfnrt':
            return "\\" + char
        if char == quote:
            return quote
        cursor.unread(char)
        if not (first := (yield from self._code_unit("u"))):
            return r"\\"
        if not 0xD800 <= int(first, 16) < 0xE000:
            return rf"\u{first}"
        second = yield from self._code_unit(r"\u")
        if second and int(first, 16) < 0xDC00 <= int(second, 16) < 0xE000:
            return rf"\u{first}\u{second}"
        cursor.unread(second and rf"\u{second}")
        return r"\ufffd"  # strict parsers refuse half a surrogate pair

    def _code_unit(self, prefix: str) -> Wait[str]:
        """Reads the prefix and four hex digits, or else nothing."""
        if not (yield from self.cursor.accept(prefix)):
            return ""
        digits = yield from self.cursor.run(_HEX)
        self.cursor.unread(digits[4:] if len(digits) >= 4 else prefix + digits)
        return digits[:4] if len(digits) >= 4 else ""

    def _space(self) -> Wait[str]:
        return _NOT_JSON_SPACE.sub("", (yield from self.cursor.run()))
