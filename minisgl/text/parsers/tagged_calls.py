"""Reads an XML-style tool call, and converts its raw values to JSON arguments."""

from collections.abc import Mapping

from minisgl.text.formats import Tags, ToolFormat
from minisgl.text.grammars.schemas import TOOL_NAME
from minisgl.text.parsers.call_pieces import CallPieces
from minisgl.text.parsers.cursor import Cursor, Wait
from minisgl.text.parsers.json_repair import NOT_JSON, PYTHON_LITERALS, decoded, escaped
from minisgl.text.parsers.tagged_value import ValueReader

_TYPES = (
    ("null", type(None)),
    ("boolean", bool),
    ("integer", int),
    ("number", int),
    ("number", float),
    ("array", list),
    ("object", dict),
)


class TaggedCalls:
    def __init__(
        self,
        cursor: Cursor,
        form: ToolFormat,
        tags: Tags,
        tools: Mapping[str, dict[str, list[str]]],
        calls: CallPieces,
    ) -> None:
        self.cursor, self.format, self.tags, self.tools, self.calls = cursor, form, tags, tools, calls

    def read(self) -> Wait[bool]:
        """Parse an XML-style call, converting its arguments to JSON. Returns whether it is a call."""
        cursor, tags = self.cursor, self.tags
        if not (yield from cursor.accept(tags.name[0])):
            return False
        name = yield from cursor.run(TOOL_NAME)
        if name not in self.tools or not (yield from cursor.accept(tags.name[1])):
            return False
        yield from cursor.run()
        if not (yield from cursor.peek(tags.key[0], tags.end or self.format.close)):
            return False
        self.calls.begin(name)
        self.calls.add_arguments("{")
        values, types = ValueReader(cursor, self.format, tags), self.tools[name]
        expected, comma = set(types), ""
        while (yield from cursor.accept_closing(tags.key[0])):
            if (key := (yield from self._key())) is None:
                break
            expected.discard(key)
            self.calls.add_arguments(f'{comma}"{escaped(key)}": ')
            own_types = (yield from self._announced_types()) or types.get(key, [])
            if not (yield from self._value(values, own_types, expected if types else None)):
                return True  # cut off, and the arguments show it
            comma = ", "
            yield from cursor.run()
        self.calls.add_arguments("}")
        yield from cursor.accept_closing(tags.end)
        return True

    def _key(self) -> Wait[str | None]:
        """Reads up to the start of the value. Returns None if the reply ends first."""
        cursor, tags = self.cursor, self.tags
        opening = tags.value[0]
        pieces: list[str] = []
        yield from cursor.run()
        if not (yield from cursor.until(pieces.append, tags.key[1], '">' if tags.typed else opening or "\n")):
            return None
        yield from cursor.accept(tags.key[1])
        if opening:
            yield from cursor.run()
            yield from cursor.accept_closing(opening)
        yield from cursor.accept(tags.padding)
        return "".join(pieces).strip()

    def _announced_types(self) -> Wait[list[str]]:
        """Read whether the value is a string, in a format that says so, and return the types it may have."""
        if not self.tags.typed:
            return []
        is_string = yield from self.cursor.run(TOOL_NAME)
        yield from self.cursor.accept_closing('">')
        return {"true": ["string"], "false": [name for name, _ in _TYPES]}.get(is_string, [])

    def _value(self, values: ValueReader, types: list[str], expected: set[str] | None) -> Wait[bool]:
        if types == ["string"]:
            self.calls.add_arguments('"')
            is_whole = yield from values.read(lambda text: self.calls.add_arguments(escaped(text)), expected)
            self.calls.add_arguments('"' if is_whole else "")
        else:
            pieces: list[str] = []
            is_whole = yield from values.read(pieces.append, expected)
            self.calls.add_arguments(_typed("".join(pieces), types) if is_whole else "")
        return is_whole


def _typed(raw: str, types: list[str]) -> str:
    """Convert a raw parameter value to JSON. It stays a string unless it is another of `types`."""
    text = raw.strip()
    if types and "string" not in types:  # templates print the history's values as Python does
        text = PYTHON_LITERALS.get(text, text)
    value = decoded(text)
    fits = any((name, type(value)) in _TYPES for name in types)
    return text if value is not NOT_JSON and (fits or "string" not in types) else f'"{escaped(raw)}"'
