"""Enforces --max-waiting-tokens, the limit on prompt tokens that wait to be scheduled."""

from dataclasses import dataclass

from msgspec import msgpack
from msgspec.structs import replace

from minisgl.core import RequestError
from minisgl.core.errors import QueueFullError
from minisgl.core.messages import Chat, Submission

_BYTES_PER_TOKEN = 4  # a guess, until the text is tokenized
_IMAGE_BYTES_PER_TOKEN = 256  # pixels wait in memory too, and a small file can stand for many


@dataclass
class _Request:
    field: str
    num_prompts: int
    known_tokens: int = 0  # of its prompts that are tokenized, whether they still wait or not
    waiting_tokens: int = 0


@dataclass
class _Prompt:
    request: _Request
    waiting_choices: int
    tokens: int
    is_guess: bool


class WaitingTokens:
    """Counts waiting prompt tokens. A prompt counts once, until all its choices have output or end.

    A request is never refused for a full queue while no other waits.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = 0
        self._prompts: dict[int, _Prompt] = {}  # by the ids of the choices that wait

    def add(self, submissions: list[Submission]) -> None:
        """Count one request's prompts, estimating the length of text.

        Raises as `correct` does, and their ids must then still be removed.
        """
        request = _Request(submissions[0].list_field, len(submissions))
        for submission in submissions:
            given = submission.prompt
            given = replace(given, images=[]) if isinstance(given, Chat) and given.images else given
            size = len(given) if isinstance(given, list) else len(msgpack.encode(given)) // _BYTES_PER_TOKEN
            prompt = _Prompt(request, len(submission.ids), 0, is_guess=not isinstance(given, list))
            self._prompts |= dict.fromkeys(submission.ids, prompt)
            self._resize(prompt, min(size, submission.max_seq_len))  # a longer one never gets to wait
            request.known_tokens += 0 if prompt.is_guess else prompt.tokens
        self._check(request, has_grown=True)

    def correct(self, id: int, tokens: int, image_bytes: int = 0) -> None:
        """Replace an estimate by the real count. Raises QueueFullError, or RequestError if it never fits."""
        if (prompt := self._prompts.get(id)) and prompt.is_guess:
            tokens += image_bytes // _IMAGE_BYTES_PER_TOKEN
            has_grown, prompt.is_guess = tokens > prompt.tokens, False
            self._resize(prompt, tokens)
            prompt.request.known_tokens += tokens
            self._check(prompt.request, has_grown)

    def remove(self, id: int) -> None:
        if prompt := self._prompts.pop(id, None):
            prompt.waiting_choices -= 1
            if not prompt.waiting_choices:
                self._resize(prompt, 0)

    def _resize(self, prompt: _Prompt, tokens: int) -> None:
        self.total += tokens - prompt.tokens
        prompt.request.waiting_tokens += tokens - prompt.tokens
        prompt.tokens = tokens

    def _check(self, request: _Request, has_grown: bool) -> None:
        if request.num_prompts > 1 and request.known_tokens > self.limit:
            raise RequestError(
                f"{request.field} has more than {self.limit} tokens in all, which is as many as may wait "
                "(--max-waiting-tokens); split the request",
                request.field,
            )
        if has_grown and self.total > self.limit and (others := self.total - request.waiting_tokens):
            raise QueueFullError(
                f"the queue is full: {others} of {self.limit} prompt tokens are waiting, "
                f"and this request has about {request.waiting_tokens}; try again later"
            )
