"""OpenAI's /v1/chat/completions, /v1/completions and /v1/models."""

import dataclasses
import time
from types import MappingProxyType
from typing import Any, Literal

import msgspec
from fastapi import APIRouter, HTTPException, Response
from msgspec import Struct

from minisgl.core import RequestError
from minisgl.core.messages import Chat, Submission
from minisgl.core.tools import tool_offer
from minisgl.media.limits import MAX_IMAGE_BYTES
from minisgl.media.parts import ImageParts
from minisgl.server.engine_client.client import EngineClient
from minisgl.server.http.bodies import json_route, parse, without_nulls
from minisgl.server.protocols.common.adapters import chosen_adapter, with_adapter
from minisgl.server.protocols.common.constraint_fields import ConstraintFields
from minisgl.server.protocols.common.conversation import template_variables
from minisgl.server.protocols.common.images import refuse_processor_settings
from minisgl.server.protocols.common.reply import Reply
from minisgl.server.protocols.common.sampling_fields import (
    UNSUPPORTED_SAMPLING,
    CacheSalt,
    num_top_logprobs,
    split_prompts,
)
from minisgl.server.protocols.common.synonyms import with_our_names
from minisgl.server.protocols.openai.chat_fields import as_function, custom_names, for_template
from minisgl.server.protocols.openai.formats import Asked, ChatFormat, CompletionFormat

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default
_UNSUPPORTED = MappingProxyType(
    {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "suffix": ("",),
        "chat_template": (),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "moderation": (),
        "input_ids": ([],),
        "return_logprob": (False,),
        **UNSUPPORTED_SAMPLING,
    }
)
_NOT_IN_CHAT = MappingProxyType({"echo": (False,), **_UNSUPPORTED})
_NOT_IN_COMPLETIONS = MappingProxyType(
    {"tools": ([],), "tool_choice": ("none", "auto"), "top_logprobs": (0,), **_UNSUPPORTED}
)


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Reasoning(Struct):
    """The `reasoning` field of a chat request, as in SGLang and OpenRouter."""

    effort: str | None = None
    enabled: bool | None = None
    exclude: bool | None = None
    max_tokens: int | None = None


class Thinking(Struct):
    """The `thinking` field of a chat request, as in DeepSeek's, Kimi's and GLM's own APIs and in LiteLLM."""

    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    budget_tokens: int | None = None
    clear_thinking: bool | None = None  # GLM's


class _Body(ConstraintFields, kw_only=True):
    max_completion_tokens: int | None = None
    best_of: int | None = None
    prompt_logprobs: int | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    no_stop_trim: bool | None = None
    return_token_ids: bool = False
    return_prompt_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: CacheSalt = ""
    add_special_tokens: bool | None = None

    def submissions(
        self, prompt: Chat | str | list[Any], field: str, defaults: dict[str, Any], asked: Asked
    ) -> list[Submission]:
        constraint, grammar_field = self.constraint()
        of_prompt = [asked.prompt_logprobs, asked.logprobs if asked.echo else None]
        reported = {
            "echo": asked.echo,
            "logprobs": asked.logprobs,
            "prompt_logprobs": max((count for count in of_prompt if count is not None), default=None),
        }
        params = self.to_params(
            defaults | constraint | reported,
            max_tokens="max_completion_tokens",
            include_stop_str_in_output="no_stop_trim",
        )
        if self.best_of not in (None, 1, params.n):
            raise RequestError("best_of above n is not supported by this server", "best_of")
        prompts = [prompt] if isinstance(prompt, Chat) else split_prompts(prompt, field, params.n)
        return [
            Submission(
                one,
                params,
                field,
                self.cache_salt,
                self.add_special_tokens,
                [],
                grammar_field,
                return_prompt_ids=asked.token_ids,
            )
            for one in prompts
        ]

    def _asked(self, model_name: str, logprobs: int | None, echo: bool) -> Asked:
        return Asked(
            model_name,
            self.n or 1,
            bool(self.stream_options.include_usage),
            logprobs,
            num_top_logprobs(self.prompt_logprobs, "prompt_logprobs"),
            echo,
            bool(self.include_stop_str_in_output if self.no_stop_trim is None else self.no_stop_trim),
            bool(self.stream_options.continuous_usage_stats),
            self.return_token_ids or self.return_prompt_token_ids,
            self.return_tokens_as_token_ids,
        )


class ChatBody(_Body, kw_only=True):
    messages: list[dict[str, Any]]
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    thinking: Thinking | bool | None = None
    include_reasoning: bool = True
    verbosity: str | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def chat(self, max_images: int = 0) -> Chat:
        given = {
            "documents": self.documents,
            "enable_thinking": self.reasoning.enabled,
            "verbosity": self.verbosity,
        }
        if isinstance(self.thinking, Thinking):
            given["enable_thinking"] = self.thinking.type != "disabled"
            given["clear_thinking"] = self.thinking.clear_thinking
        elif self.thinking is not None:
            given["enable_thinking"] = self.thinking
        effort = self.reasoning_effort or self.reasoning.effort
        images = ImageParts(max_images)
        messages = images.mark(self.messages, "messages")
        return Chat(
            [for_template(message, index) for index, message in enumerate(messages)],
            template_variables(effort, given | without_nulls(self.chat_template_kwargs)),
            self.add_generation_prompt,
            self.continue_final_message,
            tool_offer(
                [as_function(tool) for tool in self.tools], self.tool_choice, self.parallel_tool_calls
            ),
            images=images.files,
        )

    def thinking_budget(self) -> int | None:
        budget = self.thinking.budget_tokens if isinstance(self.thinking, Thinking) else None
        return self.reasoning.max_tokens if budget is None else budget

    def asked(self, model_name: str) -> Asked:
        if num_top_logprobs(self.top_logprobs, "top_logprobs") and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self._asked(model_name, self.top_logprobs if self.logprobs else None, echo=False)


class CompletionBody(_Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: bool | int = False
    echo: bool = False

    def asked(self, model_name: str) -> Asked:
        count = None if self.logprobs is False else int(self.logprobs)
        return self._asked(model_name, num_top_logprobs(count, "logprobs"), self.echo)


def routes(client: EngineClient) -> APIRouter:
    router = APIRouter(prefix="/v1")
    model_name = client.model_name
    started = int(time.time())

    def asked_by(body: ChatBody | CompletionBody, adapter: str) -> Asked:
        asked = body.asked(adapter or model_name)
        return dataclasses.replace(asked, weight_version=client.config.allow_runtime_updates)

    @router.post("/chat/completions")
    @json_route
    def chat_completions(fields: Any) -> Response:
        body = parse(with_our_names(fields), ChatBody, _NOT_IN_CHAT)
        refuse_processor_settings(fields, client.max_images)
        adapter = chosen_adapter(client, fields)
        asked = asked_by(body, adapter)
        defaults = {"max_tokens": None, "thinking_token_budget": body.thinking_budget()}
        chat = body.chat(client.max_images)
        submissions = body.submissions(chat, "messages", client.sampling_defaults | defaults, asked)
        wire = ChatFormat(
            asked, custom_names(body.tools), body.include_reasoning and not body.reasoning.exclude
        )
        return Reply(client, with_adapter(submissions, adapter), wire, body.stream)

    @router.post("/completions")
    @json_route
    def completions(fields: Any) -> Response:
        body = parse(with_our_names(fields), CompletionBody, _NOT_IN_COMPLETIONS)
        defaults = client.sampling_defaults | {
            "max_tokens": max(_COMPLETION_MAX_TOKENS, body.min_tokens or 0)
        }
        adapter = chosen_adapter(client, fields)
        asked = asked_by(body, adapter)
        submissions = body.submissions(body.prompt, "prompt", defaults, asked)
        return Reply(client, with_adapter(submissions, adapter), CompletionFormat(asked), body.stream)

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if not name:
            return await models()
        if name not in (*client.config.model_names, client.config.model_path, *client.adapters):
            raise HTTPException(404, f"no such model; this server has {model_name!r}")
        await client.ready()
        image_limits = {"count": client.max_images, "bytes": MAX_IMAGE_BYTES}
        return {
            "id": name if name in (*client.config.model_names, *client.adapters) else model_name,
            "object": "model",
            "created": started,
            "owned_by": "minisgl",
            "root": client.adapters.get(name, client.config.model_path),
            **({"parent": model_name} if name in client.adapters else {}),
            "max_model_len": client.max_seq_len,
            **({"image_limits": image_limits} if client.max_images else {}),
        }

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {
            "object": "list",
            "data": [await model(name) for name in (*client.config.model_names, *client.adapters)],
        }

    return router
