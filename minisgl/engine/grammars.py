"""Structured output: each constrained request has a matcher, which says what tokens may come next."""

import functools
import logging
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from llguidance import LLMatcher, LLTokenizer

from minisgl.core import RequestError
from minisgl.core.errors import one_line
from minisgl.core.messages import Failed, Grammar, Rejected, Request, TokenOutput, Vocabulary
from minisgl.core.plan import Masks
from minisgl.engine.grammar_errors import failure_reason
from minisgl.engine.grammar_trial import PARSER_LIMITS, ForkServer, Verdict

logger = logging.getLogger(__name__)

_CACHED_GRAMMARS = 64
_CACHED_AT_LAST_LEVEL = 4  # each of these can hold tens of MB
# A multilevel feedback queue: the most characters and CPU seconds that a grammar may take at each level.
# One that runs out of time moves to the next. Each level has its own thread, so none can starve another.
_LEVELS = ((2**12, 0.05), (2**16, 0.2), (math.inf, 3))


@dataclass
class _Job:
    """The compilation of one grammar, shared by all requests that have it."""

    level: int
    future: Future[LLMatcher | None]  # None: it needs more time than this level gives

    @property
    def has_failed(self) -> bool:
        return self.future.done() and self.future.exception() is not None


class Grammars:
    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary = vocabulary
        self._levels = [(ThreadPoolExecutor(1), ForkServer()) for _ in _LEVELS]  # llguidance frees the GIL
        self._cache: dict[Grammar, _Job] = {}  # least recently used first
        self.compiling: dict[int, tuple[Request, _Job]] = {}
        self.matchers: dict[int, tuple[LLMatcher, str]] = {}  # with the field to blame

    @functools.cached_property
    def tokenizer(self) -> LLTokenizer | str:
        """Or why there can be none. Making it holds the GIL for about a second, so a server asks early."""
        vocabulary = self._vocabulary()
        if not vocabulary.tokenizer_json or not vocabulary.eos_ids:
            return "it has no tokenizer.json, or no EOS token"
        try:
            return LLTokenizer(vocabulary.tokenizer_json, vocabulary.size, vocabulary.eos_ids)
        except ValueError as error:
            return one_line(error)

    def warm_up(self) -> None:
        """Start the fork servers for ordinary grammars in the background, so that no request waits for it."""
        for thread, fork_server in self._levels[:-1]:
            thread.submit(fork_server.start)  # if it fails, the first trial tries again

    def submit(self, request: Request, grammar: Grammar) -> None:
        """Start compiling the request's grammar, unless it is cached. A failure is never reused."""
        job = self._cache.pop(grammar, None)
        if job is None or job.has_failed:
            level = next(at for at, (size, _) in enumerate(_LEVELS) if len(grammar.source) <= size)
            job = _Job(level, self._enqueue(grammar, level))
        self._cache[grammar] = job
        self._evict()
        self.compiling[request.id] = request, job

    def compiled(self) -> Iterator[Request | Rejected]:
        """The requests whose grammars have compiled since the last call, or have failed to."""
        for request, job in list(self.compiling.values()):
            assert request.grammar
            if not job.future.done():
                continue
            if error := job.future.exception():
                del self.compiling[request.id]
                self._cache.pop(request.grammar, None)
                yield _rejection(request.id, request.grammar.field, error)
            elif matcher := job.future.result():
                del self.compiling[request.id]
                self.matchers[request.id] = matcher.deep_copy(), request.grammar.field
                yield request
            else:
                job.level += 1
                job.future = self._enqueue(request.grammar, job.level)
                self._evict()

    def forget(self, request_id: int) -> None:
        self.matchers.pop(request_id, None)
        if entry := self.compiling.pop(request_id, None):
            request, job = entry
            assert request.grammar
            # Or clients that have left could queue up any amount of work.
            if all(other is not job for _, other in self.compiling.values()) and job.future.cancel():
                self._cache.pop(request.grammar, None)

    def advance(self, output: TokenOutput) -> None:
        if entry := self.matchers.get(output.id):
            entry[0].consume_tokens(output.token_ids)  # a failure shows in its next mask

    def masks(self, requests: dict[int, int]) -> tuple[Masks, list[Failed]]:
        """`requests` has the id for each row. Those whose grammar can't go on are returned as failed."""
        rows = [row for row, request_id in requests.items() if request_id in self.matchers]
        entries = [self.matchers[requests[row]] for row in rows]
        # llguidance adds a word where the vocabulary fills its last one, and the kernel counts on none.
        size = (
            Masks.bytes_per_row(self.tokenizer.vocab_size) if isinstance(self.tokenizer, LLTokenizer) else 0
        )
        # In turn: most masks take microseconds, which is less than it takes to wake another thread.
        bits = b"".join(matcher.compute_bitmask()[:size] for matcher, _ in entries)
        failures = [
            Failed(requests[row], f"{field} can't be followed any further: {failure_reason(matcher)}", field)
            for row, (matcher, field) in zip(rows, entries, strict=True)
            if matcher.is_error()
        ]
        return Masks(rows, bits), failures

    def _evict(self) -> None:
        costly = [grammar for grammar, job in self._cache.items() if job.level == len(_LEVELS) - 1]
        for grammar in costly[:-_CACHED_AT_LAST_LEVEL]:
            del self._cache[grammar]
        if len(self._cache) > _CACHED_GRAMMARS:
            del self._cache[next(iter(self._cache))]

    def _enqueue(self, grammar: Grammar, level: int) -> Future[LLMatcher | None]:
        (thread, fork_server), tokenizer = self._levels[level], self.tokenizer
        try:
            return thread.submit(_compile, tokenizer, grammar, fork_server, level)
        except RuntimeError as error:  # the system has no thread to spare
            self._levels[level] = ThreadPoolExecutor(1), fork_server  # the old one has kept the work
            failed: Future[LLMatcher | None] = Future()
            failed.set_exception(error)
            return failed


def _compile(
    tokenizer: LLTokenizer | str, grammar: Grammar, fork_server: ForkServer, level: int
) -> LLMatcher | None:
    """Compile a grammar if its trial passes. Returns None if it should be tried at the next level."""
    if isinstance(tokenizer, str):
        raise RequestError(f"{grammar.field} can't be enforced with this model's tokenizer: {tokenizer}")
    _, seconds = _LEVELS[level]
    verdict = fork_server.trial(grammar.source, seconds)
    if verdict is Verdict.OUT_OF_TIME and level + 1 < len(_LEVELS):
        return None
    if verdict is not Verdict.SAFE:
        cost = f"more than {seconds} s of CPU time" if verdict is Verdict.OUT_OF_TIME else "too much memory"
        raise RequestError(f"{grammar.field} is too complex: compiling it takes {cost}")
    matcher = LLMatcher(tokenizer, grammar.source, log_level=0, limits=PARSER_LIMITS)
    matcher.compute_bitmask()  # shows a grammar that nothing satisfies, and warms what the copies share
    if matcher.is_error():
        raise RequestError(f"{grammar.field} is invalid: {failure_reason(matcher)}")
    return matcher


def _rejection(request_id: int, field: str, error: BaseException) -> Rejected:
    if isinstance(error, RequestError):
        return Rejected(request_id, str(error), field)
    logger.warning("Could not compile a grammar: %s", one_line(error))
    message = f"the grammar could not be compiled just now ({one_line(error)}); send the request again"
    return Rejected(request_id, message, None, transient=True)
