"""Reads and validates JSON request bodies, with errors that name the field at fault."""

import asyncio
import gc
import json
import re
import sys
from collections.abc import Awaitable, Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from minisgl.core import RequestError
from minisgl.server.http.body_budget import Reservation
from minisgl.server.http.json_size import JsonSize

Body = TypeVar("Body", bound=msgspec.Struct)
# Unsupported fields, each with its no-op values, which are accepted.
Unsupported = Mapping[str, tuple[Any, ...]]

MAX_BODY_BYTES = 32 * 2**20
MAX_BODY_SECONDS = 120
MAX_NESTING = 64

_QUICK_BODY_BYTES = 2**17
# The parser is C, and lets other threads run only while it calls Python code.
_YIELDING_HOOKS = MappingProxyType(
    {
        "parse_int": lambda text: int(text),
        "parse_float": lambda text: float(text),
        "object_hook": lambda fields: fields,
    }
)


def json_route(prepare: Callable[[Any], Response]) -> Callable[[Request], Awaitable[Response]]:
    """Decorator that turns a function from parsed JSON to a response into a route.

    For a large body, parsing and the function run in a thread. The Content-Type is ignored: curl sends a
    form's type unless it is told otherwise.
    """

    def respond(raw: bytearray, hooks: Mapping[str, Any]) -> tuple[Response, int]:
        fields, overhead = _load(raw, hooks)
        return prepare(fields), overhead

    async def route(request: Request) -> Response:
        reservation: Reservation = request.scope["reservation"]
        raw = await _read(request, reservation)
        if len(raw) <= _QUICK_BODY_BYTES:
            response, overhead = respond(raw, {})
        else:
            async with reservation.budget.parsing:
                gc.disable()  # its passes over a growing body hold the GIL, six times as long as the parser
                try:
                    response, overhead = await asyncio.to_thread(respond, raw, _YIELDING_HOOKS)
                finally:
                    gc.enable()
        reservation.grow(overhead)
        return response

    route.__name__ = prepare.__name__  # the OpenAPI description shows it
    return route


async def read_json(request: Request) -> Any:
    """For a route that has to await its work. An empty body counts as {}."""
    raw = await _read(request, request.scope["reservation"])
    return (await asyncio.to_thread(_load, raw, _YIELDING_HOOKS))[0] if raw else {}


def parse(
    fields: Any, body_type: type[Body], unsupported: Unsupported, as_text: Collection[str] = ()
) -> Body:
    """Validate parsed JSON as `body_type`, and refuse `unsupported` fields. Raises RequestError.

    Null counts as absent, and unknown fields are ignored. The fields in `as_text` reach other processes only
    as JSON text, so they may hold integers of any size.
    """
    if not isinstance(fields, dict):
        raise RequestError("body must be a JSON object", "body")
    for field, harmless in unsupported.items():
        value = fields.get(field)
        value = without_nulls(value) if isinstance(value, dict) else value
        # `logprobs: 0` asks for something and `logprobs: false` doesn't, though Python finds them equal.
        alike = (other for other in harmless if isinstance(other, bool) == isinstance(value, bool))
        if value is not None and value not in alike:
            raise RequestError(f"{field} is not supported by this server", field)
    known = {field: fields[field] for field in body_type.__struct_fields__ if fields.get(field) is not None}
    for field, value in known.items():
        _check_sendable(field, value, field in as_text)
    try:
        return msgspec.convert(known, body_type, strict=False)
    except msgspec.ValidationError as error:
        found = re.search(r"(?:`\$\.|required field `)(\w+)", str(error))
        field = found[1] if found else "body"
        raise RequestError(f"{field} is invalid: {error}", field) from None


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {field: value for field, value in fields.items() if value is not None}


async def _read(request: Request, reservation: Reservation) -> bytearray:
    raw = bytearray()
    try:
        _check_size(int(request.headers.get("content-length", 0)))
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for chunk in request.stream():
                _check_size(len(raw) + len(chunk))  # a chunked body announces no length
                reservation.grow(len(chunk))
                raw += chunk
    except TimeoutError:
        message = f"the body did not arrive within {MAX_BODY_SECONDS} s"
        raise HTTPException(408, message, {"Connection": "close"}) from None
    except (ValueError, ClientDisconnect) as error:
        raise RequestError(f"the body is not valid JSON: {error}", "body") from None
    return raw


def _load(raw: bytearray, hooks: Mapping[str, Any]) -> tuple[Any, int]:
    """Parse `raw` and empty it. Also returns about how many more bytes the result takes than `raw`."""
    try:
        text = raw.decode(json.detect_encoding(raw), "surrogatepass")  # as json.loads would
        raw.clear()
        (size := JsonSize("body")).add(text)
        # Python's parser lets NaN through, so that the check of its field can name it.
        return json.loads(text, **hooks), size.overhead + (0 if text.isascii() else sys.getsizeof(text))
    except RequestError:
        raise
    except UnicodeDecodeError as error:
        raise RequestError(f"the body is not valid UTF-8, at byte {error.start}", "body") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}", "body") from None


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB")


def _check_sendable(field: str, value: Any, as_text: bool) -> None:
    """Refuse what JSON allows but our msgpack messages don't: deep nesting, lone surrogates, huge ints."""
    level, arguments = [value], JsonSize(field)
    for _ in range(MAX_NESTING):
        containers = [item for item in level if type(item) in (dict, list)]
        for item in containers:
            if type(item) is dict and type(text := item.get("arguments")) is str:
                arguments.add(text)  # a past tool call's are JSON in a string, and will be parsed too
        level = [item for one in containers for item in (one.values() if type(one) is dict else one)]
        if not level:
            break
    else:
        raise RequestError(f"{field} is nested more than {MAX_NESTING} deep", field)
    try:
        (msgspec.json if as_text else msgspec.msgpack).encode(value)
    except UnicodeEncodeError:
        raise RequestError(
            f"{field} holds half of a surrogate pair, which is not valid text", field
        ) from None
    except OverflowError:
        raise RequestError(f"{field} holds an integer of more than 64 bits", field) from None
