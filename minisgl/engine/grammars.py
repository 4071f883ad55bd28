"""Structured output: each constrained request has a matcher, which says what tokens may come next.

A matcher sees only confirmed tokens, so a preemption or a worker's restart is nothing to it.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from minisgl.core import RequestError
from minisgl.core.errors import one_line
from minisgl.core.messages import Failed, Grammar, Rejected, Request, TokenOutput, Vocabulary
from minisgl.core.plan import Masks
from minisgl.engine.grammar_trial import try_compiling

_CACHED_GRAMMARS = 64
_COMPILING_THREADS = 2


class Grammars:
    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary = vocabulary
        self._compiler = ThreadPoolExecutor(_COMPILING_THREADS)  # llguidance lets go of the GIL
        self._cache: dict[Grammar, Future[LLMatcher]] = {}  # least recently used first
        self.compiling: dict[int, tuple[Request, Future[LLMatcher]]] = {}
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

    def submit(self, request: Request, grammar: Grammar) -> None:
        future = self._cache.pop(grammar, None) or self._compiler.submit(_compile, self.tokenizer, grammar)
        self._cache[grammar] = future
        if len(self._cache) > _CACHED_GRAMMARS:
            del self._cache[next(iter(self._cache))]
        self.compiling[request.id] = request, future

    def compiled(self) -> Iterator[Request | Rejected]:
        """The requests whose wait is over."""
        for request, future in [entry for entry in self.compiling.values() if entry[1].done()]:
            assert request.grammar
            del self.compiling[request.id]
            if error := future.exception():
                yield Rejected(request.id, str(error), request.grammar.field)
            else:
                self.matchers[request.id] = future.result().deep_copy(), request.grammar.field
                yield request

    def wait_for_one(self) -> None:
        wait([future for _, future in self.compiling.values()], return_when=FIRST_COMPLETED)

    def forget(self, request_id: int) -> None:
        self.matchers.pop(request_id, None)
        if entry := self.compiling.pop(request_id, None):
            request, future = entry
            assert request.grammar
            # Or clients that have left could queue up any amount of work.
            if all(other is not future for _, other in self.compiling.values()) and future.cancel():
                self._cache.pop(request.grammar, None)

    def advance(self, outputs: Iterable[TokenOutput]) -> None:
        for output in outputs:
            if output.finish_reason:
                self.forget(output.id)
            elif entry := self.matchers.get(output.id):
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
            Failed(requests[row], f"{field} can't be followed any further: {_reason(matcher)}", field)
            for row, (matcher, field) in zip(rows, entries, strict=True)
            if matcher.is_error()
        ]
        return Masks(rows, bits), failures


def _compile(tokenizer: LLTokenizer | str, grammar: Grammar) -> LLMatcher:
    if isinstance(tokenizer, str):
        raise RequestError(f"{grammar.field} can't be enforced with this model's tokenizer: {tokenizer}")
    try_compiling(grammar.source, grammar.field)
    matcher = LLMatcher(tokenizer, grammar.source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # shows a grammar that nothing satisfies, and warms what the copies share
    if matcher.is_error():
        raise RequestError(f"{grammar.field} is invalid: {_reason(matcher)}")
    return matcher


def _reason(matcher: LLMatcher) -> str:
    """Without its place in the grammar, which the client has never seen."""
    reason = re.sub(r"^at \d+\(\d+\): |\n\s*\d+ \| .*", "", matcher.get_error(), flags=re.DOTALL)
    return "no token fits it" if reason.startswith("NoExtensionBias") else one_line(ValueError(reason))
