"""Builds the FastAPI app from each protocol's routes, the error handlers and the middleware."""

from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from minisgl.core import EngineError, RequestError
from minisgl.core.errors import QueueFullError
from minisgl.server import operations_api, updates_api
from minisgl.server.engine_client.client import EngineClient
from minisgl.server.http.api_key import RequireKey
from minisgl.server.http.body_budget import BodyBudget
from minisgl.server.http.errors import error_response, wrong_route_response
from minisgl.server.openapi import describe_api
from minisgl.server.page import routes as chat_page
from minisgl.server.protocols.anthropic import api as anthropic_api
from minisgl.server.protocols.openai import api as openai_api
from minisgl.server.protocols.openai import tokenizer_api
from minisgl.server.protocols.pooling import api as pooling_api
from minisgl.server.protocols.responses import api as responses_api
from minisgl.server.protocols.sglang import api as generate_api


def create_app(client: EngineClient) -> FastAPI:
    app = FastAPI(title="minisgl", openapi_url=None)
    for api in (
        openai_api,
        responses_api,
        anthropic_api,
        generate_api,
        pooling_api,
        tokenizer_api,
        operations_api,
        updates_api,
        chat_page,
    ):
        app.include_router(api.routes(client))
    for status in (404, 405):
        app.add_exception_handler(status, wrong_route_response)
    for kind in (RequestError, QueueFullError, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    app.add_middleware(BodyBudget, client.config.max_waiting_tokens, client.metrics)
    if key := client.config.api_key:
        app.add_middleware(RequireKey, key)
    if origins := client.config.origins:  # around the key's check, since a preflight request has no key
        app.add_middleware(
            CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> dict[str, Any]:
        return describe_api(app, bool(key))

    return app
