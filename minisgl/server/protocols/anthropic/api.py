"""Anthropic's /v1/messages and /v1/messages/count_tokens: the routes, and their request bodies."""

from collections.abc import Container, Iterator
from types import MappingProxyType
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from msgspec import Meta, Struct
from msgspec.structs import replace

from minisgl.core import RequestError
from minisgl.core.messages import Chat, Submission
from minisgl.core.queries import Tokenize
from minisgl.media.parts import ImageParts
from minisgl.server.engine_client.client import EngineClient
from minisgl.server.http.bodies import json_route, parse, without_nulls
from minisgl.server.protocols.anthropic.format import AnthropicFormat
from minisgl.server.protocols.anthropic.input import Turn, chat_messages, clear_thinking
from minisgl.server.protocols.anthropic.tools import ToolChoice, Toolset
from minisgl.server.protocols.common.adapters import chosen_adapter, with_adapter
from minisgl.server.protocols.common.constraint_fields import ConstraintFields
from minisgl.server.protocols.common.images import refuse_processor_settings
from minisgl.server.protocols.common.left_out import left_out_logger
from minisgl.server.protocols.common.reply import NamedEventReply, TokenizerReply
from minisgl.server.protocols.common.sampling_fields import CHAT_ONLY, UNSUPPORTED_SAMPLING, CacheSalt
from minisgl.server.protocols.common.synonyms import with_our_names
from minisgl.text.server_defaults import THINKING_SWITCHES

_CLEAR_THINKING = "clear_thinking_20251015"
_UNSUPPORTED = MappingProxyType(
    {
        "n": (1,),
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
        "thread": (),
        **CHAT_ONLY,
        **UNSUPPORTED_SAMPLING,
    }
)


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    format: OutputFormat | None = None
    effort: str | None = None
    task_budget: Any = None


class ContextManagement(Struct):
    edits: list[dict[str, Any]] | None = None

    def apply(self, messages: list[dict[str, Any]]) -> None:
        for edit in self.edits or ():
            if edit.get("type") != _CLEAR_THINKING:
                continue
            match edit.get("keep"):
                case {"type": "thinking_turns", "value": int(count)} if count >= 0:
                    clear_thinking(messages, count)
                case None | "all" | {"type": "all"}:
                    pass
                case _:
                    message = 'context_management must keep "all" or a number of thinking_turns'
                    raise RequestError(message, "context_management")


class MessagesBody(ConstraintFields, kw_only=True):
    messages: list[Turn]
    system: str | list[dict[str, Any]] = ""
    stop_sequences: list[str] | None = None
    stream: bool = False
    tools: list[dict[str, Any]] = []
    tool_choice: ToolChoice | None = None
    context_management: ContextManagement | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older name of output_config.format
    chat_template_kwargs: dict[str, Any] = {}
    cache_salt: CacheSalt = ""

    def submission(
        self,
        tools: Toolset,
        defaults: dict[str, Any],
        server_variables: Container[str] = (),
        max_images: int = 0,
    ) -> Submission:
        """Convert the request into a `Submission` for the engine.

        `defaults` are the default sampling parameters. `server_variables` names the chat template variables
        for which the server has a default.
        """
        config = self.output_config or OutputConfig()
        thinking = self.thinking or Thinking("disabled")  # as at Anthropic, so the first block is the text
        constraint, field = self.constraint()
        budget = without_nulls({"thinking_token_budget": thinking.budget_tokens})
        params = self.to_params(defaults | constraint | budget | {"max_tokens": None}, stop="stop_sequences")
        efforts = [one.output_config.effort for one in self.messages if one.output_config]
        variables = {
            "enable_thinking": thinking.type in ("enabled", "adaptive"),
            "thinking_budget": thinking.budget_tokens,
            "reasoning_effort": next(filter(None, reversed(efforts)), config.effort),
        }
        given = without_nulls(self.chat_template_kwargs)
        is_unsaid = self.thinking is None and given.keys().isdisjoint(THINKING_SWITCHES)
        has_default = any(name in server_variables for name in THINKING_SWITCHES)
        if self.thinking is None and has_default:
            del variables["enable_thinking"]
        images = ImageParts(max_images)
        turns = [
            replace(turn, content=images.mark(turn.content, f"messages[{index}].content"))
            for index, turn in enumerate(self.messages)
        ]
        messages = chat_messages(self.system, turns, tools)
        if self.context_management:
            self.context_management.apply(messages)
        is_prefill = bool(messages) and messages[-1]["role"] == "assistant"
        chat = Chat(
            messages,
            without_nulls(variables) | given,
            continue_final_message=is_prefill and "tool_calls" not in messages[-1],
            tools=tools.offer(self.tool_choice or ToolChoice("auto")),
            thinking_off_by_default=is_unsaid and (bool(variables["reasoning_effort"]) or not has_default),
            images=images.files,
        )
        return Submission(chat, params, "messages", self.cache_salt, grammar_field=field)

    def hints_left_out(self) -> Iterator[str]:
        """Yield the token-saving options that this request asks for and the server ignores.

        Agents send them on every turn, so refusing them would stop the agent.
        """
        edits = self.context_management.edits if self.context_management else None
        if any(edit.get("type") != _CLEAR_THINKING for edit in edits or ()):
            yield f"context_management edits other than {_CLEAR_THINKING}"
        if self.output_config and self.output_config.task_budget is not None:
            yield "output_config.task_budget"

    def _constraints(self) -> Iterator[tuple[str, str, Any]]:
        if self.output_config and self.output_config.format:
            yield "output_config.format", "json_schema", self.output_config.format.schema
        elif self.output_format:
            yield "output_format", "json_schema", self.output_format.schema
        yield from super()._constraints()


def routes(client: EngineClient) -> APIRouter:
    router = APIRouter(prefix="/v1/messages")
    model_name = client.model_name

    log_left_out = left_out_logger()

    def submission_of(body: MessagesBody, defaults: dict[str, Any]) -> Submission:
        tools = Toolset(body.tools)
        variables = client.config.default_chat_template_kwargs or ()
        submission = body.submission(tools, defaults, variables, client.max_images)
        for kind in tools.left_out:
            log_left_out(f"Anthropic's hosted tool {kind}")
        for hint in body.hints_left_out():
            log_left_out(hint)
        return submission

    @router.post("")
    @json_route
    def messages(fields: Any) -> Response:
        body = parse_body(fields)
        refuse_processor_settings(fields, client.max_images)
        adapter = chosen_adapter(client, fields)
        wire = AnthropicFormat(
            adapter or model_name, bool(body.thinking and body.thinking.display == "omitted")
        )
        return NamedEventReply(
            client, with_adapter([submission_of(body, client.sampling_defaults)], adapter), wire, body.stream
        )

    @router.post("/count_tokens")
    @json_route
    def count_tokens(fields: Any) -> Response:
        body = parse_body(fields)
        refuse_processor_settings(fields, client.max_images)
        return TokenizerReply(
            client, Tokenize(submission_of(body, {})), lambda ids: {"input_tokens": len(ids)}
        )

    return router


def parse_body(fields: Any) -> MessagesBody:
    # A past call's input holds what the model wrote, which may be an integer of any size.
    return parse(with_our_names(fields), MessagesBody, _UNSUPPORTED, as_text=["messages"])
