"""Builds /openapi.json, from FastAPI's routes and the msgspec types of their bodies."""

from types import MappingProxyType
from typing import Any

import msgspec
from fastapi import FastAPI

from minisgl.server.http.errors import ANTHROPIC_PATH, AnthropicErrorBody, ErrorBody
from minisgl.server.protocols.anthropic.api import MessagesBody
from minisgl.server.protocols.openai.api import ChatBody, CompletionBody
from minisgl.server.protocols.openai.tokenizer_api import DetokenizeBody, TokenizeBody
from minisgl.server.protocols.pooling.api import EmbeddingsBody, RerankBody, ScoreBody
from minisgl.server.protocols.responses.api import ResponsesBody
from minisgl.server.protocols.sglang.api import GenerateBody
from minisgl.server.updates_api import ROUTES as UPDATE_ROUTES

_STREAMED = MappingProxyType(
    {
        "/v1/chat/completions": ChatBody,
        "/v1/completions": CompletionBody,
        "/generate": GenerateBody,
        "/v1/responses": ResponsesBody,
        "/v1/messages": MessagesBody,
    }
)
_BODIES = MappingProxyType(
    {
        **_STREAMED,
        "/v1/messages/count_tokens": MessagesBody,
        "/tokenize": TokenizeBody,
        "/detokenize": DetokenizeBody,
        "/v1/embeddings": EmbeddingsBody,
        **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RerankBody),
        **dict.fromkeys(("/score", "/v1/score"), ScoreBody),
        **{path: body for path, (body, _) in UPDATE_ROUTES.items()},
    }
)


def describe_api(app: FastAPI, has_key: bool) -> dict[str, Any]:
    (openai_error, anthropic_error, *bodies), schemas = msgspec.json.schema_components(
        [ErrorBody, AnthropicErrorBody, *_BODIES.values()], ref_template="#/components/schemas/{name}"
    )
    description = app.openapi() | {"components": {"schemas": schemas}}
    paths = description["paths"]
    for path, methods in paths.items():
        error = anthropic_error if path.startswith(ANTHROPIC_PATH) else openai_error
        for operation in methods.values():
            operation["responses"].pop("422", None)  # FastAPI's own check, which our routes can't fail
            operation["responses"]["default"] = {"description": "An error", "content": _as_json(error)}
    for path, body in zip(_BODIES, bodies, strict=True):
        paths[path]["post"]["requestBody"] = {"required": True, "content": _as_json(body)}
        if path in _STREAMED:
            paths[path]["post"]["responses"]["200"]["content"]["text/event-stream"] = {}
    if has_key:
        description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        description["security"] = [{"key": []}]
        paths["/health"]["get"]["security"] = []
    return description


def _as_json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
