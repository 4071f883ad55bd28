"""The native /generate route, with SGLang's request format and with mini-SGLang's."""

import itertools
import uuid
from collections import defaultdict
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

from fastapi import APIRouter, Response

from minisgl.core import RequestError, SamplingParams
from minisgl.core.completion import Completion
from minisgl.core.messages import Submission, TextOutput
from minisgl.server.engine_client.client import EngineClient
from minisgl.server.http.bodies import json_route, parse, without_nulls
from minisgl.server.protocols.common.adapters import chosen_adapter, with_adapter
from minisgl.server.protocols.common.constraint_fields import ConstraintFields
from minisgl.server.protocols.common.logprobs import sglang_logprobs
from minisgl.server.protocols.common.reply import Event, Reply
from minisgl.server.protocols.common.sampling_fields import (
    UNSUPPORTED_SAMPLING,
    CacheSalt,
    num_top_logprobs,
    split_prompts,
)
from minisgl.server.protocols.common.synonyms import with_our_names

_MAX_NEW_TOKENS = 128  # SGLang's default
_UNSUPPORTED = MappingProxyType(
    {
        "image_data": ([],),
        "audio_data": ([],),
        "video_data": ([],),
        "input_embeds": (),
        "positional_embed_overrides": (),
        "multi_item_delimiter_indices": (),
        "require_reasoning": (False,),
        "return_entropy": (False,),
        "return_flat_raw_top_logprobs": (False,),
        "return_indexer_topk": (False,),
        "return_prompt_token_ids": (False,),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "token_ids_logprob": ([],),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "prompt_logprobs": (),
        "echo": (False,),
        **UNSUPPORTED_SAMPLING,
    }
)
_SYNONYMS = MappingProxyType(
    {
        "max_tokens": "max_new_tokens",
        "min_tokens": "min_new_tokens",
        "seed": "sampling_seed",
        "include_stop_str_in_output": "no_stop_trim",
    }
)


class GenerateSampling(ConstraintFields, kw_only=True):
    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    sampling_seed: int | None = None
    no_stop_trim: bool | None = None


class GenerateBody(GenerateSampling, kw_only=True):
    """A /generate request. SGLang nests the sampling fields; mini-SGLang has them beside `prompt`."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    prompt: str | None = None
    sampling_params: Any = None
    stream: bool | None = None
    rid: Any = None  # an id for /abort_request, or a list with one for each prompt
    cache_salt: CacheSalt = ""
    return_logprob: bool = False
    top_logprobs_num: int = 0
    logprob_start_len: int = -1  # where the prompt's entries start; -1 for none
    return_text_in_logprobs: bool = False

    def logprob_params(self) -> dict[str, Any]:
        count = num_top_logprobs(self.top_logprobs_num, "top_logprobs_num")
        if not self.return_logprob:
            return {}
        return {"logprobs": count, "prompt_logprobs": count if self.logprob_start_len >= 0 else None}

    def submissions(self, field: str, fields: dict[str, Any], defaults: dict[str, Any]) -> list[Submission]:
        """Return a `Submission` for each prompt in `field`. `fields` is the body as it was sent."""
        given, nested = getattr(self, field), self.sampling_params
        if isinstance(nested, list):
            self._check_list(nested, len(split_prompts(given, field, 1)))
            sampling = [self._sampling({}, one, defaults) for one in nested]
            if len({params.n for params, _ in sampling}) > 1:
                raise RequestError("n must be the same in all of sampling_params", "n")
        else:
            sampling = [self._sampling(fields, nested, defaults)]
        return [
            Submission(prompt, params, field, self.cache_salt, grammar_field=grammar_field)
            for prompt, (params, grammar_field) in zip(
                split_prompts(given, field, sampling[0][0].n), itertools.cycle(sampling)
            )
        ]

    def _check_list(self, nested: list[Any], num_prompts: int) -> None:
        if len(nested) != num_prompts:
            message = f"sampling_params has {len(nested)} entries for {num_prompts} prompts"
            raise RequestError(message, "sampling_params")
        for name in GenerateSampling.__struct_fields__:
            if getattr(self, name) is not None:
                raise RequestError(f"with a list of sampling_params, {name} belongs in its entries", name)

    def _sampling(
        self, beside: dict[str, Any], nested: Any, defaults: dict[str, Any]
    ) -> tuple[SamplingParams, str]:
        """Return one prompt's sampling parameters, and the field that its output constraint came in."""
        if not isinstance(nested, dict | None):
            raise RequestError("sampling_params must be a JSON object, or a list of them", "sampling_params")
        sampling = parse(beside | with_our_names(without_nulls(nested or {})), GenerateSampling, _UNSUPPORTED)
        least = sampling.min_new_tokens or sampling.min_tokens or 0
        constraint, grammar_field = sampling.constraint()
        defaults = defaults | {"max_tokens": max(_MAX_NEW_TOKENS, least)} | constraint | self.logprob_params()
        return sampling.to_params(defaults, **_SYNONYMS), grammar_field


def routes(client: EngineClient) -> APIRouter:
    router = APIRouter()

    @router.post("/generate")
    @json_route
    def generate(fields: Any) -> Response:
        fields = with_our_names(fields)
        body = parse(fields, GenerateBody, _UNSUPPORTED)
        named = [field for field in ("text", "input_ids", "prompt") if getattr(body, field) is not None]
        if len(named) != 1:
            raise RequestError("give exactly one of text, input_ids and prompt", "text")
        field = named[0]

        submissions = body.submissions(field, fields, client.sampling_defaults)
        paths = fields.get("lora_path")
        if not isinstance(paths, list) or not paths:
            submissions = with_adapter(submissions, chosen_adapter(client, fields))
        elif len(paths) == len(submissions):
            for submission, path in zip(submissions, paths, strict=True):
                submission.adapter = chosen_adapter(client, fields | {"lora_path": path})
        else:
            raise RequestError(
                f"lora_path has {len(paths)} entries for {len(submissions)} prompts", "lora_path"
            )
        num_choices = len(submissions) * submissions[0].params.n
        is_batch = submissions[0].prompt is not getattr(body, field) or submissions[0].params.n > 1
        if field == "prompt":
            if is_batch and body.stream is not False:
                raise RequestError("a plain-text stream holds one choice; for n above 1, use text", "n")
            if body.return_logprob and body.stream is not False:
                raise RequestError(
                    "a plain-text stream has no place for logprobs; use text", "return_logprob"
                )
            return Reply(
                client, submissions, _PlainTextFormat(body, is_batch, num_choices), body.stream is not False
            )
        wire = _IncrementalFormat if client.config.incremental_streaming_output else _SGLangFormat
        return Reply(client, submissions, wire(body, is_batch, num_choices), bool(body.stream))

    return router


class _SGLangFormat:
    def __init__(self, body: GenerateBody, is_batch: bool, num_choices: int) -> None:
        self.body = body
        self.is_batch = is_batch
        self.num_choices = num_choices
        given = body.rid if isinstance(body.rid, list) else [body.rid]
        self.ids = [one for one in given if isinstance(one, str)] or [uuid.uuid4().hex]
        self.logprobs: dict[int, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))

    def whole(self, choices: list[Completion]) -> Any:
        return (
            [self._so_far(*choice) for choice in enumerate(choices)]
            if self.is_batch
            else self._so_far(0, choices[0])
        )

    def opening(self, choices: list[Completion]) -> Iterator[Event]:
        yield from ()

    def update(self, choices: list[Completion], index: int, output: TextOutput) -> Iterator[Event]:
        yield self._so_far(index, choices[index])

    def closing(self, choices: list[Completion]) -> Iterator[Event]:
        yield from ()

    def _so_far(self, index: int, choice: Completion) -> dict[str, Any]:
        return self._event(index, choice, choice, self.logprobs[index])

    def _event(
        self,
        index: int,
        choice: Completion,
        generated: Completion | TextOutput,
        formatted: dict[str, list[Any]],
    ) -> dict[str, Any]:
        """Build one event: the text, ids and logprobs of `generated`, and the whole choice's token counts."""
        detail = (
            {"matched": choice.matched_stop}
            if choice.finish_reason == "stop"
            else {"length": len(choice.token_ids)}
        )
        return {
            "index": index,
            "text": generated.text,
            "output_ids": generated.token_ids,
            "meta_info": {
                "id": self.ids[index * len(self.ids) // self.num_choices],
                "finish_reason": choice.finish_reason and {"type": choice.finish_reason, **detail},
                "prompt_tokens": choice.num_prompt_tokens,
                "completion_tokens": len(choice.token_ids),
                "cached_tokens": choice.num_cached_tokens,
                "weight_version": choice.weight_version,
                **(self._logprobs(generated, formatted) if self.body.return_logprob else {}),
            },
        }

    def _logprobs(
        self, generated: Completion | TextOutput, formatted: dict[str, list[Any]]
    ) -> dict[str, Any]:
        """Format the logprobs that `formatted` doesn't have yet, add them to it, and return it.

        A cumulative stream repeats all logprobs in every event, but this way each is formatted once.
        """
        options = self.body.top_logprobs_num > 0, self.body.return_text_in_logprobs
        for side, entries, start in (
            ("input", generated.prompt_logprobs or [], max(0, self.body.logprob_start_len)),
            ("output", generated.logprobs or [], 0),
        ):
            unformatted = entries[start + len(formatted[f"{side}_token_logprobs"]) :]
            for key, values in sglang_logprobs(side, unformatted, *options).items():
                formatted[key] += values
        return formatted


class _IncrementalFormat(_SGLangFormat):
    """With --incremental-streaming-output, each event has only the new text, ids and logprobs."""

    def update(self, choices: list[Completion], index: int, output: TextOutput) -> Iterator[Event]:
        yield self._event(index, choices[index], output, defaultdict(list))


class _PlainTextFormat(_SGLangFormat):
    """mini-SGLang's stream: each event is the new text, bare."""

    def update(self, choices: list[Completion], index: int, output: TextOutput) -> Iterator[Event]:
        if output.text:
            yield output.text
