"""Reads text that arrives in pieces as if it were all there.

Each method is a generator that yields while it needs more text. So a parser is straight-line code, and its
result can't depend on where the text was cut. No more than a marker's length is ever read twice.
"""

import json
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from minisgl.text.stop_strings import start_of_partial

_Result = TypeVar("_Result")
Wait: TypeAlias = Generator[None, None, _Result]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Cursor:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._has_ended = False
        self._recorded: list[str] | None = None

    def feed(self, piece: str, is_last: bool) -> None:
        self._text, self._at, self._has_ended = self._text[self._at :] + piece, 0, is_last

    def record(self) -> None:
        """Keeps what is read from here on, in case it turns out to be plain text."""
        self._recorded = []

    def stop_recording(self) -> str:
        recorded, self._recorded = self._recorded, None
        return "".join(recorded or ())

    def peek(self, *literals: str) -> Wait[bool]:
        """Whether one of them comes next."""
        while not self._text.startswith(literals, self._at):
            if self._has_ended or not any(map(self._may_become, literals)):
                return False
            yield
        return True

    def accept(self, literal: str) -> Wait[bool]:
        if found := (yield from self.peek(literal)):
            self._take(self._at + len(literal))
        return found

    def accept_closing(self, literal: str) -> Wait[bool]:
        """As `accept`, but the text may be cut off inside it."""
        if (yield from self.accept(literal)):
            return True
        if is_cut := self._may_become(literal):
            self._take(len(self._text))
        return is_cut

    def run(self, characters: re.Pattern[str] = _SPACE) -> Wait[str]:
        """Reads a run of a class of characters, by default of whitespace."""
        pieces = []
        while (yield from self._more()):
            if match := characters.match(self._text, self._at):
                pieces.append(self._take(match.end()))
            if self._at < len(self._text):
                break
        return "".join(pieces)

    def until(self, sink: Sink, *markers: str) -> Wait[bool]:
        """Passes on the text before the first marker, or else all text. Says whether a marker is next."""
        pattern = re.compile("|".join(map(re.escape, markers)))
        while not (match := pattern.search(self._text, self._at)):
            if self._has_ended:
                sink(self._take(len(self._text)))
                return False
            sink(self._take(max(self._at, min(start_of_partial(self._text, one) for one in markers))))
            yield
        sink(self._take(match.start()))
        return True

    def rest(self, sink: Sink) -> Wait[None]:
        while (yield from self._more()):
            sink(self._take(len(self._text)))

    def json_value(self, sink: Sink, depth: int = 0) -> Wait[None]:
        """Passes on one value, of which `depth` brackets are open already.

        It finds the end, and escapes the line breaks and tabs that models leave raw in strings.
        """
        in_string = escaped = False
        while (yield from self._more()):
            for at in range(self._at, len(self._text)):
                char = self._text[at]
                if in_string and char < " ":
                    # A backslash before it, as at the end of a shell's line, was meant as text.
                    sink(self._take(at + 1)[:-1] + "\\" * escaped + json.dumps(char)[1:-1])
                    escaped = False
                elif in_string:
                    in_string, escaped = escaped or char != '"', not escaped and char == "\\"
                elif char == "<" or (char in ",}]" and not depth):  # a tag: the model left a bracket open
                    sink(self._take(at))
                    return
                else:
                    in_string = char == '"'
                    depth += (char in "{[") - (char in "}]")
                if char in '"}]' and not in_string and not depth:
                    sink(self._take(at + 1))
                    return
            sink(self._take(len(self._text)))

    def _more(self) -> Wait[bool]:
        while self._at == len(self._text) and not self._has_ended:
            yield
        return self._at < len(self._text)

    def _may_become(self, literal: str) -> bool:
        return literal.startswith(self._text[self._at : self._at + len(literal)])

    def _take(self, end: int) -> str:
        piece, self._at = self._text[self._at : end], end
        if self._recorded is not None:
            self._recorded.append(piece)
        return piece
