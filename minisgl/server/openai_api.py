"""OpenAI's /v1/chat/completions, /v1/completions and /v1/models."""

import time
import uuid
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from msgspec import Struct

from minisgl.core import RequestError
from minisgl.core.completion import Completion
from minisgl.core.messages import Chat, Submission, TextOutput
from minisgl.server.bodies import parse, read_json
from minisgl.server.client import EngineClient
from minisgl.server.reply import Event, Reply
from minisgl.server.sampling_fields import UNSUPPORTED_SAMPLING, SamplingFields, split_prompts

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default
_UNSUPPORTED = MappingProxyType(
    {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "echo": (False,),
        "suffix": ("",),
        "chat_template": (),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        **UNSUPPORTED_SAMPLING,
    }
)


class StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(SamplingFields, kw_only=True):
    max_completion_tokens: int | None = None
    best_of: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str = ""
    add_special_tokens: bool | None = None

    def submissions(
        self, prompt: Chat | str | list[Any], field: str, defaults: dict[str, Any]
    ) -> list[Submission]:
        params = self.to_params(defaults, max_tokens="max_completion_tokens")
        if self.best_of not in (None, 1, params.n):
            raise RequestError("best_of above n is not supported by this server", "best_of")
        prompts = [prompt] if isinstance(prompt, Chat) else split_prompts(prompt, field, params.n)
        return [Submission(one, params, field, self.cache_salt, self.add_special_tokens) for one in prompts]


class ChatBody(_Body, kw_only=True):
    messages: list[dict[str, Any]]
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class CompletionBody(_Body, kw_only=True):
    prompt: str | list[str | int | list[int]]


def routes(client: EngineClient) -> APIRouter:
    router = APIRouter(prefix="/v1")
    model_name = client.config.served_model_name or client.config.model_path
    started = int(time.time())

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = parse(await read_json(request), ChatBody, _UNSUPPORTED)
        effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
        chat = Chat(
            body.messages,
            effort | body.chat_template_kwargs,
            body.add_generation_prompt,
            body.continue_final_message,
        )
        submissions = body.submissions(chat, "messages", client.sampling_defaults | {"max_tokens": None})
        return Reply(client, submissions, _ChatFormat(model_name, body), body.stream)

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        body = parse(await read_json(request), CompletionBody, _UNSUPPORTED)
        defaults = client.sampling_defaults | {
            "max_tokens": max(_COMPLETION_MAX_TOKENS, body.min_tokens or 0)
        }
        submissions = body.submissions(body.prompt, "prompt", defaults)
        return Reply(client, submissions, _CompletionFormat(model_name, body), body.stream)

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if not name:
            return await models()
        if name not in (model_name, client.config.model_path):
            raise HTTPException(404, f"no such model; this server has {model_name!r}")
        await client.ready()
        return {
            "id": model_name,
            "object": "model",
            "created": started,
            "owned_by": "minisgl",
            "root": client.config.model_path,
            "max_model_len": client.max_seq_len,
        }

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(model_name)]}

    return router


class _CompletionFormat:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model_name: str, body: _Body) -> None:
        self.n = body.n or 1
        self.include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self.head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self, choices: list[Completion]) -> Any:
        spelled = [
            _choice(index, self._whole_text(one.text), one.finish_reason) for index, one in enumerate(choices)
        ]
        return self.head | {"object": self.whole_object, "choices": spelled, "usage": self._usage(choices)}

    def opening(self, choices: list[Completion]) -> Iterator[Event]:
        yield from ()

    def update(self, choices: list[Completion], index: int, output: TextOutput) -> Iterator[Event]:
        if output.text or output.finish_reason:
            yield self._chunk(_choice(index, {"text": output.text}, output.finish_reason))

    def closing(self, choices: list[Completion]) -> Iterator[Event]:
        if self.include_usage:
            yield self._chunk() | {"usage": self._usage(choices)}

    def _whole_text(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _chunk(self, *choices: dict[str, Any]) -> dict[str, Any]:
        return self.head | {"object": self.chunk_object, "choices": choices}

    def _usage(self, choices: list[Completion]) -> dict[str, Any]:
        # A prompt counts once, by its first choice; the others always find it cached.
        prompt_tokens = sum(choice.num_prompt_tokens for choice in choices[:: self.n])
        completion_tokens = sum(len(choice.token_ids) for choice in choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(choice.num_cached_tokens for choice in choices[:: self.n])
            },
        }


class _ChatFormat(_CompletionFormat):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, choices: list[Completion]) -> Iterator[Event]:
        for index in range(len(choices)):
            yield self._chunk(_choice(index, {"delta": {"role": "assistant", "content": ""}}))

    def update(self, choices: list[Completion], index: int, output: TextOutput) -> Iterator[Event]:
        if output.text:
            yield self._chunk(_choice(index, {"delta": {"content": output.text}}))
        if output.finish_reason:
            yield self._chunk(_choice(index, {"delta": {}}, output.finish_reason))

    def _whole_text(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}


def _choice(index: int, content: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}
