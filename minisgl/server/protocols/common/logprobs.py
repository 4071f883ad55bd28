"""Formats logprobs for each protocol.

Each token's entry is encoded to JSON at once. As Python objects, a million would take hundreds of megabytes,
and seconds of garbage collection.
"""

import codecs
from collections.abc import Iterator
from typing import Any

from msgspec import Raw, json

from minisgl.core.logprob import Logprob


def chat_logprobs(entries: list[Logprob], as_ids: bool = False) -> dict[str, Any]:
    def formatted(token_id: int, token_bytes: bytes, logprob: float | None) -> dict[str, Any]:
        return {
            "token": _label(token_id, token_bytes, as_ids),
            "logprob": logprob,
            "bytes": list(token_bytes),
        }

    content = [
        _encoded(
            formatted(entry.token_id, entry.token_bytes, entry.logprob)
            | {"top_logprobs": [formatted(*top) for top in _top(entry)]}
        )
        for entry in entries
    ]
    return {"content": content, "refusal": None}


class TextLogprobs:
    """Formats one choice's logprobs for /v1/completions, counting characters for `text_offset`."""

    def __init__(self, num_top: int, as_ids: bool) -> None:
        self.as_ids = as_ids
        self.num_top = num_top
        self.offset = 0
        self.utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def format(self, prompt: list[Logprob], output: list[Logprob], text: str) -> dict[str, Any]:
        """Format the next entries. If `prompt` has any, `text` must start with the echoed prompt."""
        entries = prompt + output
        offsets = []
        for token_bytes in [*_as_echoed(prompt, text.encode()), *(entry.token_bytes for entry in output)]:
            offsets.append(self.offset)
            self.offset += len(self.utf8.decode(token_bytes))
        return {
            "tokens": [_label(entry.token_id, entry.token_bytes, self.as_ids) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [None if entry.logprob is None else self._by_name(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _by_name(self, entry: Logprob) -> Raw:
        named: dict[str, float | None] = {}
        own = entry.token_id, entry.token_bytes, entry.logprob
        for token_id, token_bytes, logprob in [*_top(entry)[: self.num_top], own]:
            # If two tokens have the same text, keep the likelier.
            named.setdefault(_label(token_id, token_bytes, self.as_ids), logprob)
        return _encoded(named)


def vllm_prompt_logprobs(entries: list[Logprob], num_top: int) -> list[Raw | None]:
    def by_id(entry: Logprob) -> dict[int, Any]:
        own = {"logprob": entry.logprob, "rank": None, "decoded_token": _name(entry.token_bytes)}
        return {entry.token_id: own} | {
            token_id: {"logprob": logprob, "rank": rank, "decoded_token": _name(token_bytes)}
            for rank, (token_id, token_bytes, logprob) in enumerate(_top(entry)[:num_top], 1)
        }

    return [None if entry.logprob is None else _encoded(by_id(entry)) for entry in entries]


def sglang_logprobs(side: str, entries: list[Logprob], with_top: bool, with_text: bool) -> dict[str, Any]:
    """Format logprobs as /generate's `meta_info` fields. `side` is "input" or "output"."""

    def triple(token_id: int, token_bytes: bytes, logprob: float | None) -> tuple[Any, ...]:
        return logprob, token_id, _name(token_bytes) if with_text else None

    formatted: dict[str, Any] = {
        f"{side}_token_logprobs": [triple(one.token_id, one.token_bytes, one.logprob) for one in entries]
    }
    if with_top:
        formatted[f"{side}_top_logprobs"] = [
            _encoded([triple(*top) for top in _top(one)] or None) for one in entries
        ]
    return formatted


def _as_echoed(prompt: list[Logprob], text: bytes) -> Iterator[bytes]:
    """Yield the bytes of `text` that each prompt token stands for.

    They can differ from the token's own, since a tokenizer may add a BOS, or a space before a word.
    """
    at = 0
    for entry in prompt:
        candidates = (entry.token_bytes, entry.token_bytes.removeprefix(b" "), b"")
        echoed = next(echoed for echoed in candidates if text.startswith(echoed, at))
        at += len(echoed)
        yield echoed


def _encoded(value: Any) -> Raw:
    return Raw(json.encode(value))


def _top(entry: Logprob) -> list[tuple[int, bytes, float]]:
    return list(zip(entry.top_ids, entry.top_bytes, entry.top_logprobs, strict=True))


def _label(token_id: int, token_bytes: bytes, as_id: bool) -> str:
    return f"token_id:{token_id}" if as_id else _name(token_bytes)


def _name(token_bytes: bytes) -> str:
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:  # part of a character, as OpenAI writes it
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)
