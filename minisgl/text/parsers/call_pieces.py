"""Collects the tool calls that a parser reads, as the pieces in which they are streamed."""

import re
import secrets

from minisgl.core.parser_settings import ParserSettings
from minisgl.core.tools import ToolCall
from minisgl.text.formats import TOOL_FORMATS
from minisgl.text.parsers.cursor import Cursor

SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates refuse any other in the history


class CallPieces:
    def __init__(self, cursor: Cursor | None, settings: ParserSettings, unsent: list[ToolCall]) -> None:
        """`cursor` holds back the text that may be a call, if there is such text."""
        self.cursor, self.unsent, self.parallel = cursor, unsent, settings.parallel
        self.has_short_ids = bool(settings.tool_parser and TOOL_FORMATS[settings.tool_parser].id_marker)
        self.count = 0

    def begin(self, name: str, call_id: str = "") -> None:
        """Start a call. The text that was held back for it can no longer become content."""
        if self.cursor:
            self.cursor.stop_recording()
        self.count += 1
        if self.parallel or self.count == 1:
            new_id = secrets.token_hex(5)[:9] if self.has_short_ids else f"call_{secrets.token_hex(12)}"
            self.unsent.append(ToolCall(self.count - 1, call_id or new_id, name))

    def add_arguments(self, text: str) -> None:
        if text and (self.parallel or self.count == 1):
            if not self.unsent:
                self.unsent.append(ToolCall(self.count - 1))
            self.unsent[-1].arguments += text
