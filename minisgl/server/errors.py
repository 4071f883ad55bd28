"""Every failure in OpenAI's shape."""

from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import Request, Response
from starlette.exceptions import HTTPException

from minisgl.core import EngineError, RequestError


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    if isinstance(error, RequestError):
        status, message, param = 400, str(error), error.param
    elif isinstance(error, HTTPException):
        status, message, param = error.status_code, error.detail, None
    elif isinstance(error, EngineError):
        status, message, param = 503, str(error), None
    else:
        status, message, param = 500, "internal error; the server's log has the details", None
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": status}}


async def error_response(_: Request, error: Exception) -> Response:
    status, body = describe(error)
    return Response(msgspec.json.encode(body), status, getattr(error, "headers", None), "application/json")


async def wrong_route_response(request: Request, error: Exception) -> Response:
    """The router says only "Not Found", and the usual cause, a base URL without /v1, is hard to see."""
    if isinstance(error, HTTPException) and error.detail == HTTPStatus(error.status_code).phrase:
        error.detail = (
            f"no route for {request.method} {request.url.path}; "
            "OpenAI's routes are under /v1, as in POST /v1/chat/completions"
        )
    return await error_response(request, error)
