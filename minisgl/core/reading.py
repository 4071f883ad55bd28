"""What the detokenizer must know of a request's prompt."""

from msgspec import Struct


class Reading(Struct, frozen=True):
    """The encoder decides it, and the scheduler passes it on unread."""

    echo: str = ""  # goes before the output
