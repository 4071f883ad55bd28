"""Writes the terms of an llguidance Lark grammar: literals, JSON values and a format's markers."""

import json
from collections.abc import Mapping
from typing import Any

from minisgl.text.formats import pieces_of

ANY_TEXT = "/(?s:.*)/"  # which matches no control token

# Enough to indent, and too little for a model to lose itself in.
_WHITESPACE = r"( |\n[ \t]{0,16})"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_term(schema: dict[str, Any], strict: bool) -> str:
    """Return the term for JSON that fits a schema, which `enforceable` must have rewritten."""
    # Lenient, llguidance reads a `oneOf` as `anyOf` if it can't prove that the branches exclude each other.
    options = {"whitespace_pattern": _WHITESPACE, "lenient": not strict}
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False, separators=(",", ":"))


class Markers:
    """Writes markers as the model's control tokens where it has them, and otherwise as text."""

    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self.control_ids = control_ids  # the tokens that no text in a grammar matches

    def term(self, *markers: str) -> str:
        """Return the term for these markers in a row."""
        return " ".join(filter(None, (self._joined(*self._split(marker)) for marker in markers)))

    def text_up_to(self, rule: str, marker: str) -> str:
        """Return a rule for any text and then the marker."""
        text, rest = self._split(marker)
        if not rest:  # as text, the marker would be just more text, unless the rule ends at its first match
            return f"{rule}[lazy]: {ANY_TEXT} {quoted(text)}"
        return f"{rule}: {rule.upper()} {rest}\n{rule.upper()}: {ANY_TEXT} {self._joined(text, '')}"

    def raw_text(self, rule: str, allowed: str, marker: str) -> str:
        """Return a rule for text that the terminal `allowed` matches, and then the marker that ends it."""
        text, rest = self._split(marker)
        token = next(filter(lambda piece: len(piece) > 2, pieces_of(marker)))
        # One terminal, since the lexer never gives back the start of a marker that it took for text.
        terminal = f"({allowed} & ~({ANY_TEXT} {quoted(token)} {ANY_TEXT})) {self._joined(text, '')}"
        return f"{rule}: {rule.upper()} {rest}\n{rule.upper()}: {terminal}"

    def _split(self, marker: str) -> tuple[str, str]:
        """Return a marker's text before its first control token, and the term for the rest."""
        pieces = pieces_of(marker)
        at = next((at for at, piece in enumerate(pieces) if piece in self.control_ids), len(pieces))
        ids = self.control_ids
        rest = (f"<[{ids[piece]}]>" if piece in ids else quoted(piece) for piece in pieces[at:])
        return "".join(pieces[:at]), " ".join(rest)

    @staticmethod
    def _joined(text: str, term: str) -> str:
        return f"{quoted(text)} {term}".strip() if text else term
