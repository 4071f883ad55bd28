"""The ways to fail, by whose fault it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self


class StartupError(ValueError):
    """A flag or a checkpoint can't be used. The message is one line, fit to show alone."""


class RequestError(ValueError):
    """One request is wrong. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLongError(RequestError):
    """A prompt doesn't fit the context. `tokens` is an estimate if the text was too long to be counted."""

    def __init__(self, message: str, param: str | None = None, tokens: int = 0, context: int = 0) -> None:
        super().__init__(message, param)
        self.tokens = tokens
        self.context = context

    @classmethod
    def of(cls, field: str, tokens: int, context: int, size: str = "") -> Self:
        """In OpenAI's words, by which agents know to shorten a conversation. `size` replaces the count."""
        size = size or f"{tokens} tokens, and the output needs at least one more"
        message = f"This model's maximum context length is {context} tokens. However, {field} has {size}"
        return cls(f"{message}. Please reduce its length", field, tokens, context)


class EngineError(RuntimeError):
    """The engine has failed, through no fault of the request."""


class InternalError(EngineError):
    """A bug has failed one request. The log has the traceback, and other requests go on."""

    def __init__(self) -> None:
        super().__init__("internal error; the server's log has the details")


class QueueFullError(Exception):
    """There is no room for the request now, but there will be."""


def one_line(error: BaseException) -> str:
    """A library's error, shortened to stand inside one of our messages."""
    return " ".join(str(error).split())[:400] or type(error).__name__


@contextmanager
def refused_as_request(param: str | None = None) -> Iterator[None]:
    """For files that are read while the engine runs: what would refuse a start now refuses one request."""
    try:
        yield
    except StartupError as error:
        raise RequestError(str(error).removeprefix("--model-path "), param) from None
