"""OpenAI's /v1/responses: the routes, and their request body."""

import asyncio
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Iterator
from types import MappingProxyType
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct
from starlette.types import Receive, Scope, Send

from minisgl.core import RequestError
from minisgl.core.messages import Chat, Submission
from minisgl.core.sampling_params import MAX_TOP_LOGPROBS
from minisgl.media.parts import ImageParts
from minisgl.server.engine_client.client import EngineClient
from minisgl.server.http.bodies import json_route, parse
from minisgl.server.protocols.common.adapters import chosen_adapter, with_adapter
from minisgl.server.protocols.common.constraint_fields import ConstraintFields
from minisgl.server.protocols.common.conversation import template_variables
from minisgl.server.protocols.common.images import refuse_processor_settings, with_images_fetched
from minisgl.server.protocols.common.left_out import left_out_logger
from minisgl.server.protocols.common.reply import NamedEventReply
from minisgl.server.protocols.common.sampling_fields import CHAT_ONLY, UNSUPPORTED_SAMPLING, CacheSalt
from minisgl.server.protocols.common.synonyms import with_our_names
from minisgl.server.protocols.responses.codex import CodexStream, is_from_codex
from minisgl.server.protocols.responses.format import ResponsesFormat
from minisgl.server.protocols.responses.input import Item, messages_of
from minisgl.server.protocols.responses.store import ResponseStore
from minisgl.server.protocols.responses.tools import Toolset, is_hosted
from minisgl.server.protocols.responses.truncation import truncated

UNSUPPORTED = MappingProxyType(
    {
        "n": (1,),
        "background": (False,),
        "conversation": (),
        "prompt": (),
        "context_management": ([],),
        "moderation": (),
        # vLLM's
        "enable_response_messages": (False,),
        "previous_input_messages": ([],),
        **CHAT_ONLY,
        **UNSUPPORTED_SAMPLING,
    }
)
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "tool_choice",
    "truncation",
)


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextConfig(Struct):
    format: TextFormat | None = None
    verbosity: str | None = None


class Reasoning(Struct, omit_defaults=True):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    # These two are declared so that asking for more gets a 400.
    mode: Literal["standard"] | None = None
    experimental: Annotated[dict[str, Any], Meta(max_length=0)] | None = None


class PromptCacheOptions(Struct):
    prewarm: bool | None = None


class ResponsesBody(ConstraintFields, kw_only=True):
    input: str | list[dict[str, Any]] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: int | None = None
    stream: bool = False
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig | None = None
    reasoning: Reasoning | None = None
    include: list[str] = []
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    metadata: dict[str, Any] = {}
    prompt_cache_options: PromptCacheOptions | None = None
    chat_template_kwargs: dict[str, Any] = {}
    cache_salt: CacheSalt = ""

    @property
    def format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat("text")

    @property
    def items(self) -> list[Item]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def submission(
        self, items: list[tuple[str, Item]], tools: Toolset, defaults: dict[str, Any], max_images: int = 0
    ) -> Submission:
        """Convert the request into a `Submission` for the engine.

        `items` is the whole conversation, including stored turns. Every tool on offer is added to `tools`.
        """
        if not items:
            raise RequestError("input must not be empty", "input")
        if self.prompt_cache_options and self.prompt_cache_options.prewarm:
            message = "prompt_cache_options.prewarm is not supported; a request for one token fills the cache"
            raise RequestError(message, "prompt_cache_options")
        constraint, field = self.constraint()
        params = self.to_params(defaults | constraint | {"max_tokens": None}, max_tokens="max_output_tokens")
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            params = dataclasses.replace(params, logprobs=self.top_logprobs)
        reasoning = self.reasoning or Reasoning()
        given = {"verbosity": self.text and self.text.verbosity} | self.chat_template_kwargs
        tools.add(self.tools, "tools")
        images = ImageParts(max_images)
        items = [(place, images.mark(item, place)) for place, item in items]
        messages = messages_of(self.instructions, items, tools, reasoning.context != "current_turn")
        offer = tools.offer(self.tool_choice, self.parallel_tool_calls)
        chat = Chat(messages, template_variables(reasoning.effort, given), tools=offer, images=images.files)
        return Submission(chat, params, "input", self.cache_salt, grammar_field=field)

    def _is_strict(self) -> bool:
        return bool(self.format.strict) or super()._is_strict()

    def _constraints(self) -> Iterator[tuple[str, str, Any]]:
        if self.format.type != "text":
            schema = self.format.schema if self.format.type == "json_schema" else {"type": "object"}
            if schema is None:
                raise RequestError("text.format of type json_schema needs a schema", "text.format")
            yield "text.format", "json_schema", schema
        yield from super()._constraints()


class _LaterReply(Response):
    """A response that first awaits `make`, and then sends the response that it returns."""

    def __init__(self, make: Callable[[Scope], Awaitable[Response]]) -> None:
        super().__init__()
        self.makers = [make]  # popped, so that the parsed body is freed while the reply runs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = await self.makers.pop()(scope)
        await reply(scope, receive, send)


def routes(client: EngineClient) -> APIRouter:
    router = APIRouter(prefix="/v1")
    store = ResponseStore(client.config.response_store_mib * 2**20)
    loading = asyncio.Semaphore(2)  # bounds the memory that is not reserved yet, and lets short ones pass

    log_left_out = left_out_logger()

    def read(body: ResponsesBody, adapter: str) -> tuple[Submission, ResponsesFormat, int]:
        """Return the submission, its response format, and the whole conversation's size in bytes."""
        items, tools = store.recall(body.previous_response_id, body.items), Toolset()
        submission = body.submission(items, tools, client.sampling_defaults, client.max_images)
        for kind in tools.left_out:
            log_left_out(f"the hosted tool {kind}")
        settings = {field: getattr(body, field) for field in _ECHOED} | {
            "model": adapter or client.model_name,
            "tools": [tool for tool in body.tools if not is_hosted(tool)],
            "text": {"format": body.format},
            "temperature": submission.params.temperature,
            "top_p": submission.params.top_p,
        }
        history = msgspec.json.encode([item for _, item in items])
        keep = functools.partial(store.put, history=history) if body.store and store.budget else None
        return submission, ResponsesFormat(msgspec.to_builtins(settings), tools.callees, keep), len(history)

    async def reply_to(body: ResponsesBody, adapter: str, scope: Scope) -> Response:
        async with loading:  # in a thread, since a short body can stand for a long conversation
            submission, wire, num_bytes = await asyncio.to_thread(read, body, adapter)
            scope["reservation"].grow(num_bytes)
        if body.truncation == "auto":
            submission = await truncated(client, await with_images_fetched(submission, client.config, scope))
        reply = CodexStream if body.stream and is_from_codex(scope) else NamedEventReply
        return reply(client, with_adapter([submission], adapter), wire, body.stream)

    @router.post("/responses")
    @json_route
    def responses(fields: Any) -> Response:
        body = parse(with_our_names(fields), ResponsesBody, UNSUPPORTED)
        refuse_processor_settings(fields, client.max_images)
        return _LaterReply(functools.partial(reply_to, body, chosen_adapter(client, fields)))

    @router.get("/responses/{response_id}")
    async def stored_response(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise RequestError("a stored response can't be streamed again", "stream")
        return Response(store.get(response_id), media_type="application/json")

    @router.delete("/responses/{response_id}")
    async def delete_response(response_id: str) -> dict[str, Any]:
        store.delete(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    return router
