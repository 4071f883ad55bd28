"""An SDK against the frontend in this process, with the test saying what the model says."""

import asyncio

import httpx2

from minisgl.core.messages import Queued, TextOutput
from minisgl.core.tools import ToolCall
from tests.server.engine_client.test_engine_seam import run

PROMPT_TOKENS, CACHED_TOKENS = 10, 4
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
# Short, since a tiny model's context must hold it a byte at a time.
ONLY_ONE = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}


def text_output(text="", finish_reason=None, **fields):
    return TextOutput(0, text, [97], finish_reason, CACHED_TOKENS, **fields)


THINKS_AND_CALLS = (
    text_output(reasoning="Two "),
    text_output("Let ", reasoning="cities."),
    text_output("me look."),
    text_output(tool_calls=[ToolCall(0, "call_a", "weather", '{"city": ')]),
    text_output(tool_calls=[ToolCall(0, arguments='"Oslo"}'), ToolCall(1, "call_b", "weather")]),
    text_output(finish_reason="stop", tool_calls=[ToolCall(1, arguments='{"city": "Rome"}')]),
)


def http_client(engine):
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(engine.app), trust_env=False)


def play(call, events):
    """What `call(http_client)` returns when the engine sends these events, and its submission."""
    results = []

    async def answer(engine):
        submission = await engine.tokenizer.receive()
        engine.frontend.send([Queued(0, PROMPT_TOKENS), *events])
        return submission

    async def scenario(engine):
        results.extend(await asyncio.gather(call(http_client(engine)), answer(engine)))

    run(scenario)
    return results
