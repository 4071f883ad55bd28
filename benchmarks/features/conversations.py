"""The `agent` workload: conversations behind one system prompt, and how much of each prompt is not new.

Prompts are token ids, laid out as Qwen3.5's chat template does it, so that a prefix can be counted exactly.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

# The template's tokens. Text is drawn from those above them.
_START, _END, _SYSTEM, _USER, _ASSISTANT, _LINE, _THINK = range(1, 8)


@dataclass(frozen=True, kw_only=True)
class Conversations:
    """Lengths are in tokens; a pair is the least and the most. Published figures depend on the defaults."""

    count: int = 32
    turns: int = 10
    system: int = 8192
    user: tuple[int, int] = (32, 256)
    thought: tuple[int, int] = (16, 48)
    answer: tuple[int, int] = (8, 24)
    keeps_thoughts: bool = False
    highest_token: int = 10_000
    seed: int = 0

    def clients(self) -> list[Iterator["Turn"]]:
        """Each yields its next turn once the last one's `reply` has been filled in."""
        rng = random.Random(self.seed)
        system = [_START, _SYSTEM, _LINE, *self._text(rng, self.system), _END, _LINE]
        return [self._client(system, random.Random(rng.random())) for _ in range(self.count)]

    def _client(self, history: list[int], rng: random.Random) -> Iterator["Turn"]:
        for number in range(self.turns):
            user, thought, answer = (rng.randint(*span) for span in (self.user, self.thought, self.answer))
            history = [*history, _START, _USER, _LINE, *self._text(rng, user), _END, _LINE]
            history += _START, _ASSISTANT, _LINE
            yield (turn := Turn(number, [*history, _THINK, _LINE], thought + answer))
            history += [_THINK, _LINE, *turn.reply] if self.keeps_thoughts else turn.reply[thought:]
            history += _END, _LINE

    def _text(self, rng: random.Random, length: int) -> list[int]:
        return rng.choices(range(_THINK + 1, self.highest_token + 1), k=length)


@dataclass
class Turn:
    """One request, and what came of it."""

    number: int  # in its conversation, from 0
    prompt: list[int]
    max_tokens: int
    sent: float = 0  # this and the next are times of `time.perf_counter`
    first_token: float = 0
    reply: list[int] = field(default_factory=list)
    cached_tokens: int = 0


def reusable_tokens(exchanges: Iterable[tuple[Sequence[int], Sequence[int]]]) -> Iterator[int]:
    """For each prompt and reply in turn, the prompt's longest common prefix with anything computed earlier.

    A prompt's last token is always computed, for its logits, and a reply's last token never is.
    """
    trie: dict[int, Any] = {}
    for prompt, reply in exchanges:
        node, known = trie, 0
        for token in [*prompt, *reply[:-1]]:
            known += token in node
            node = node.setdefault(token, {})
        yield min(known, len(prompt) - 1)
