"""What `LLM` takes: prompts and sampling parameters, also as the dicts of vLLM and SGLang."""

import dataclasses
import numbers
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from minisgl.core.changes import MEMORY_PARTS, MemoryPart
from minisgl.core.errors import RequestError
from minisgl.core.messages import Chat, Prompt
from minisgl.core.pooling import PoolingParams
from minisgl.core.sampling_params import SamplingParams

PromptInput = str | Sequence[int] | Mapping[str, Any]
ParamsInput = SamplingParams | Mapping[str, Any]


def is_one_prompt(prompts: PromptInput | Sequence[PromptInput]) -> bool:
    return isinstance(prompts, str | Mapping) or (
        len(prompts) > 0 and isinstance(prompts[0], numbers.Integral)
    )


def read_prompt(given: Any) -> Prompt:
    """Text, token ids, or a dict with one of them. Raises RequestError."""
    if isinstance(given, Chat):
        return given
    if isinstance(given, Mapping):
        if not given or given.keys() - {"prompt", "prompt_token_ids"}:
            keys = list(given)
            raise RequestError(
                f"a prompt's dict takes prompt or prompt_token_ids; got {keys!r:.80}", "prompt"
            )
        given = given.get("prompt_token_ids", given.get("prompt"))
    try:
        if isinstance(given, str):
            given.encode()
            return given
        with suppress(msgspec.ValidationError):
            return msgspec.convert(given, list[int])  # several times as fast, where the ids are plain ints
        return list(map(operator.index, given))
    except (TypeError, UnicodeError):
        raise RequestError("a prompt must be valid Unicode text or a list of token ids", "prompt") from None


def read_params(given: ParamsInput) -> SamplingParams:
    """A checked copy. Raises RequestError."""
    if isinstance(given, SamplingParams):
        return dataclasses.replace(given)  # checks again what was assigned since it was made
    if not isinstance(given, Mapping):
        raise RequestError("sampling_params must be SamplingParams or a dict", "sampling_params")
    sglang_names = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
    keywords = {sglang_names.get(key, key): value for key, value in given.items()}
    for key in keywords.keys() - {field.name for field in dataclasses.fields(SamplingParams)}:
        raise RequestError(f"sampling_params has the unknown key {key!r:.40}", "sampling_params")
    return SamplingParams(**keywords)


def read_pooling(given: PoolingParams) -> PoolingParams:
    """A checked copy. Raises RequestError."""
    try:
        return msgspec.json.decode(msgspec.json.encode(given), type=PoolingParams)
    except (msgspec.ValidationError, TypeError, UnicodeError) as error:
        raise RequestError(f"an argument is invalid: {error}") from None


def read_memory_parts(tags: Any) -> frozenset[MemoryPart]:
    """What the `tags` of a sleep or a wake name. None or an empty list is all. Raises RequestError."""
    if not isinstance(tags, list | tuple | None) or any(tag not in MEMORY_PARTS for tag in tags or ()):
        raise RequestError(f"tags takes a list with {' or '.join(MEMORY_PARTS)}", "tags")
    return frozenset(tags or MEMORY_PARTS)
