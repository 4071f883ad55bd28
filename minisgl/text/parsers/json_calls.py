"""Reads a tool call that is a JSON object, or in Mistral's newer form a name and a JSON object."""

from collections.abc import Container

from minisgl.text.formats import ToolFormat
from minisgl.text.grammars.schemas import TOOL_NAME
from minisgl.text.parsers.call_pieces import SHORT_ID, CallPieces
from minisgl.text.parsers.cursor import Cursor, Wait
from minisgl.text.parsers.json_repair import JsonRepair, decoded


class JsonCalls:
    def __init__(self, cursor: Cursor, form: ToolFormat, tools: Container[str], calls: CallPieces) -> None:
        self.cursor, self.format, self.tools, self.calls = cursor, form, tools, calls
        after = form.frame.after_arguments if form.frame else ()
        self.markers = tuple(marker for marker in (form.open, form.close, *after) if marker.strip())

    def read(self) -> Wait[bool]:
        """Parse {"name": "f", "arguments": {...}}, in any key order. Returns whether it is a call."""
        cursor = self.cursor
        # Without a marker, a name alone is just JSON.
        name, arguments, has_begun = "", "{}" if self.format.open else "", False
        if not (yield from cursor.accept("{")):
            return False
        while (key := (yield from self._json_key())) is not None:
            is_arguments = key in ("arguments", "parameters")
            if has_begun or key in ("type", "id"):
                yield from self._json_text()
            elif key == "name":
                name = decoded((yield from self._json_text()))
                if not isinstance(name, str) or name not in self.tools:
                    return False
            elif is_arguments and name and (yield from cursor.peek("{")):
                if not (has_begun := (yield from self.arguments(name))):
                    return False
            elif is_arguments:  # before the name, or wrapped in a string: they can't be streamed
                arguments = yield from self._json_text()
            else:
                return False
            yield from cursor.run()
            if not (yield from cursor.accept(",")):
                break
        is_closed = (yield from cursor.accept("}")) or (yield from cursor.peek(*self.markers))
        if not has_begun and is_closed and name and (arguments := _as_object(arguments)):
            self.calls.begin(name)
            self.calls.add_arguments(arguments)
            return True
        return has_begun

    def _json_key(self) -> Wait[str | None]:
        yield from self.cursor.run()
        if not (yield from self.cursor.peek('"')):
            return None
        key = decoded((yield from self._json_text()))
        yield from self.cursor.run()
        if not (yield from self.cursor.accept(":")):
            return None
        yield from self.cursor.run()
        return str(key)

    def _json_text(self) -> Wait[str]:
        pieces: list[str] = []
        yield from JsonRepair(self.cursor, pieces.append, self.markers).value()
        return "".join(pieces)

    def arguments(self, name: str, call_id: str = "") -> Wait[bool]:
        """Begin a call and stream its arguments, if an object comes next. Returns whether one does."""
        cursor = self.cursor
        if not (yield from cursor.accept("{")):
            return False
        space = yield from cursor.run()
        if not (yield from cursor.peek('"', "}")):
            return False
        self.calls.begin(name, call_id)
        if (yield from cursor.accept("}")):
            self.calls.add_arguments("{}")
        else:
            cursor.unread("{" + space)
            yield from JsonRepair(cursor, self.calls.add_arguments, self.markers).value()
        return True

    def read_marked(self) -> Wait[bool]:
        """Parse Mistral's f[CALL_ID]abc123XYZ[ARGS]{...}. Returns whether it is a call."""
        cursor, call_id = self.cursor, ""
        if (name := (yield from cursor.run(TOOL_NAME))) not in self.tools:
            return False
        if (yield from cursor.accept(self.format.id_marker)):
            call_id = yield from cursor.run(TOOL_NAME)
        yield from cursor.accept(self.format.arguments_marker)
        yield from cursor.run()
        return (yield from self.arguments(name, call_id if SHORT_ID.fullmatch(call_id) else ""))


def _as_object(text: str) -> str:
    """Return arguments as a JSON object's text, unwrapped from any string, or "" if they aren't one."""
    if isinstance(value := decoded(text), str):
        value = decoded(text := value or "{}")
    if value in (None, {}):
        return "{}"
    return text if isinstance(value, dict) else ""
