"""Every failure in OpenAI's shape."""

from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import Request, Response
from starlette.exceptions import HTTPException

from minisgl.core import EngineError, RequestError
from minisgl.server.client import QueueFullError

_RETRY_SECONDS = 1


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: int


class ErrorBody(msgspec.Struct):
    error: ErrorDetail


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    if isinstance(error, RequestError):
        status, message, param = 400, str(error), error.param
    elif isinstance(error, HTTPException):
        status, message, param = error.status_code, error.detail, None
    elif isinstance(error, QueueFullError):
        status, message, param = 429, str(error), None
    elif isinstance(error, EngineError):
        status, message, param = 503, str(error), None
    else:
        status, message, param = 500, "internal error; the server's log has the details", None
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, msgspec.to_builtins(ErrorBody(ErrorDetail(message, kind, param, status)))


def response_for(error: Exception) -> Response:
    status, body = describe(error)
    headers = {"Retry-After": str(_RETRY_SECONDS)} if status == 429 else getattr(error, "headers", None)
    return Response(msgspec.json.encode(body), status, headers, "application/json")


async def error_response(_: Request, error: Exception) -> Response:
    return response_for(error)


async def wrong_route_response(request: Request, error: Exception) -> Response:
    """The router says only "Not Found", and the usual cause, a base URL without /v1, is hard to see."""
    if isinstance(error, HTTPException) and error.detail == HTTPStatus(error.status_code).phrase:
        error.detail = (
            f"no route for {request.method} {request.url.path}; "
            "OpenAI's routes are under /v1, as in POST /v1/chat/completions"
        )
    return await error_response(request, error)
