"""Several requests to /v1/responses in a row, with the test saying what the model says."""

import asyncio

from msgspec.structs import replace

from minisgl.core.messages import Queued, TokenizerDone
from minisgl.core.tools import ToolCall
from tests.server.engine_client.test_engine_seam import run
from tests.server.played import PROMPT_TOKENS, http_client, text_output
from tests.server.protocols.openai.test_openai_sdk import openai

ROUTE = "/v1/responses"


def calls(name, arguments):
    """A call, a character at a time."""
    pieces = [ToolCall(0, "call_a", name), *(ToolCall(0, arguments=character) for character in arguments)]
    return [*(text_output(tool_calls=[piece]) for piece in pieces), text_output("", "stop")]


class Turns:
    """The model says what `script` holds, and then "Done." `chats` are the prompts that it was given."""

    def __init__(self, engine):
        self.engine, self.http, self.script, self.chats = engine, engine.http, [], []
        self.responses = openai.AsyncOpenAI(
            base_url="http://127.0.0.1/v1",
            api_key="unused",
            max_retries=0,
            http_client=http_client(engine),
            _strict_response_validation=True,
        ).responses

    async def create(self, **fields):
        return await self.responses.create(**{"model": "any", "input": "Hi"} | fields)

    async def events(self, **fields):
        return [event async for event in await self.create(stream=True, **fields)]

    async def post(self, **fields):
        return await self.http.post(ROUTE, json={"input": "Hi"} | fields)

    async def answer_forever(self):
        while True:
            submission = await self.engine.tokenizer.receive()
            self.chats.append(submission.prompt)
            self.params = submission.params
            [id], outputs = (
                submission.ids,
                self.script.pop(0) if self.script else [text_output("Done.", "stop")],
            )
            self.engine.frontend.send([Queued(id, PROMPT_TOKENS), *(replace(one, id=id) for one in outputs)])
            self.engine.frontend.send(TokenizerDone(0))


def in_turns(scenario, **flags):
    async def answered(engine):
        turns = Turns(engine)
        answering = asyncio.create_task(turns.answer_forever())
        try:
            await scenario(turns)
        finally:
            answering.cancel()

    run(answered, **flags)
