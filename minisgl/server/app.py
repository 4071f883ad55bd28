"""The routes, put together."""

from fastapi import FastAPI
from starlette.exceptions import HTTPException

from minisgl.core import EngineError, RequestError
from minisgl.server import generate_api, openai_api
from minisgl.server.client import EngineClient
from minisgl.server.errors import error_response, wrong_route_response


def create_app(client: EngineClient) -> FastAPI:
    app = FastAPI(title="minisgl", openapi_url=None)
    app.include_router(openai_api.routes(client))
    app.include_router(generate_api.routes(client))
    for status in (404, 405):
        app.add_exception_handler(status, wrong_route_response)
    for kind in (RequestError, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)

    @app.api_route("/health", methods=["GET", "HEAD"])  # `wget --spider` and some balancers send HEAD
    async def health() -> dict[str, str]:
        if not client.is_serving:
            raise EngineError("the server is stopping" if client.stopped.is_set() else "the model is loading")
        return {"status": "ok"}

    return app
