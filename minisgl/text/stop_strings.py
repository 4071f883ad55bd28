"""Finds stop strings in text that arrives in pieces."""


class StopStrings:
    """Matches stop strings in a stream, holding back text that may be the start of one."""

    def __init__(self, stops: list[str], keep_stop: bool = False) -> None:
        self.stops = stops
        self.keep_stop = keep_stop
        self.held = ""

    def feed(self, piece: str) -> tuple[str, str | None]:
        """Add text. Returns the text that is now safe to send, and the stop string that matched, if any."""
        text = self.held + piece
        if found := [(at + len(stop), at, stop) for stop in self.stops if (at := text.find(stop)) >= 0]:
            end, start, stop = min(found)  # the first to be complete, however the text was cut into pieces
            self.held = ""
            return text[: end if self.keep_stop else start], stop
        safe = min(start_of_partial(text, stop) for stop in self.stops)
        self.held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        """Return the text that is held back, and start afresh."""
        held, self.held = self.held, ""
        return held


def start_of_partial(text: str, stop: str) -> int:
    """Return where the end of `text` starts to match `stop`, or len(text) if it doesn't."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
