"""The OpenAPI description. FastAPI knows the routes, but their bodies are msgspec's."""

from types import MappingProxyType
from typing import Any

import msgspec
from fastapi import FastAPI

from minisgl.server.errors import ErrorBody
from minisgl.server.generate_api import GenerateBody
from minisgl.server.openai_api import ChatBody, CompletionBody

_BODIES = MappingProxyType(
    {"/v1/chat/completions": ChatBody, "/v1/completions": CompletionBody, "/generate": GenerateBody}
)


def describe_api(app: FastAPI, has_key: bool) -> dict[str, Any]:
    (error, *bodies), schemas = msgspec.json.schema_components(
        [ErrorBody, *_BODIES.values()], ref_template="#/components/schemas/{name}"
    )
    description = app.openapi() | {"components": {"schemas": schemas}}
    paths = description["paths"]
    for methods in paths.values():
        for operation in methods.values():
            operation["responses"].pop("422", None)  # FastAPI's own check, which our routes can't fail
            operation["responses"]["default"] = {"description": "An error", "content": _as_json(error)}
    for path, body in zip(_BODIES, bodies, strict=True):
        paths[path]["post"]["requestBody"] = {"required": True, "content": _as_json(body)}
        paths[path]["post"]["responses"]["200"]["content"]["text/event-stream"] = {}
    if has_key:
        description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        description["security"] = [{"key": []}]
        paths["/health"]["get"]["security"] = []
    return description


def _as_json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
