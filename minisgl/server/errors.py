"""Every failure in OpenAI's shape."""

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
