"""The frontend in this process, with the test in the engine's place, for what is hard to provoke."""

import asyncio
import json
import shutil
from contextlib import ExitStack, closing
from types import SimpleNamespace

import httpx
import pytest

from minisgl.config import Config
from minisgl.core import EngineError
from minisgl.core.messages import Abort, Admitted, Failed, Ready, Status, Submission, TextOutput, Totals
from minisgl.server.app import create_app
from minisgl.server.client import EngineClient
from minisgl.transport import AsyncInbox, Outbox, make_socket_folder
from tests.server.calls import COMPLETIONS, data_of, refusal


class Engine:
    def __init__(self, cleanup, **flags):
        folder = make_socket_folder()
        cleanup.callback(shutil.rmtree, folder)
        self.client = EngineClient(Config("tiny", **flags), SimpleNamespace(sampling_defaults={}), folder)
        cleanup.callback(self.client.close)
        self.tokenizer = cleanup.enter_context(closing(AsyncInbox(folder, "tokenizer-0", Submission)))
        self.scheduler = cleanup.enter_context(closing(AsyncInbox(folder, "scheduler", list[Abort])))
        self.frontend = cleanup.enter_context(closing(Outbox(folder, "frontend")))
        self.app = create_app(self.client)
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(self.app), base_url="http://127.0.0.1")
        self.receiving = asyncio.create_task(self.client.receive_forever())
        self.watching = asyncio.create_task(self.client.watch_forever())
        for message in (status(), Ready(), Ready(), Ready(64)):
            self.frontend.send(message)

    def post(self, **body):
        return asyncio.create_task(self.http.post(COMPLETIONS, json={"prompt": "Hi"} | body))

    async def admit(self):
        submission = await self.tokenizer.receive()
        self.frontend.send([Admitted(id, 2, submission.params) for id in submission.ids])
        return submission.ids


def status(recovering=False):
    return Status(0, 0, 0, 64, Totals(), 0, recovering, [], {})


def text(id, finish_reason=None):
    return TextOutput(id, "a", [97], finish_reason, 0)


def run(scenario, **flags):
    async def main():
        with ExitStack() as cleanup:
            engine = Engine(cleanup, **flags)
            try:
                await engine.client.ready()
                await scenario(engine)
            finally:
                engine.receiving.cancel()
                engine.watching.cancel()

    asyncio.run(main())


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_failed_choice_fails_its_request_and_no_other(stream):
    async def scenario(engine):
        doomed = engine.post(n=2, stream=stream)
        failing, sibling = await engine.admit()
        bystander = engine.post()
        [other] = await engine.admit()
        engine.frontend.send([text(failing), Failed(failing, "it crashes the workers"), text(other, "stop")])
        response = await doomed
        error = json.loads(data_of(response.text)[-1])["error"] if stream else refusal(response, 503)
        assert (error["type"], error["message"]) == ("server_error", "it crashes the workers")
        assert Abort(sibling) in await engine.scheduler.receive()
        assert (await bystander).json()["choices"][0]["text"] == "a"

    run(scenario)


def test_during_recovery_health_fails_and_requests_queue():
    async def scenario(engine):
        engine.frontend.send(status(recovering=True))
        while (health := await engine.http.get("/health")).status_code == 200:
            await asyncio.sleep(0.01)
        assert "restarted" in refusal(health, 503)["message"]
        waiting = engine.post()
        [id] = await engine.admit()
        engine.frontend.send(status())
        engine.frontend.send([text(id, "stop")])
        assert (await waiting).status_code == 200
        assert (await engine.http.get("/health")).status_code == 200

    run(scenario)


def test_a_silent_scheduler_is_an_error(monkeypatch):
    async def scenario(engine):
        with pytest.raises(EngineError, match="the scheduler is stuck"):
            await engine.watching

    monkeypatch.setattr("minisgl.server.client._SCHEDULER_GRACE_SECONDS", 0)
    run(scenario, step_timeout=0.1)


def test_a_reader_that_falls_far_behind_is_aborted_and_holds_up_nobody():
    async def scenario(engine):
        written, reading = [], asyncio.Event()

        async def blocked_app(scope, receive, send):
            async def blocked_send(message):
                if body := message.get("body"):
                    written.append(body)
                    await reading.wait()
                await send(message)

            await engine.app(scope, receive, blocked_send)

        http = httpx.AsyncClient(transport=httpx.ASGITransport(blocked_app), base_url="http://127.0.0.1")
        slow = asyncio.create_task(http.post(COMPLETIONS, json={"prompt": "Hi", "stream": True}))
        [id] = await engine.admit()
        engine.frontend.send([text(id)] * 20_000)
        assert await engine.scheduler.receive() == [Abort(id)]

        bystander = engine.post()
        [other] = await engine.admit()
        engine.frontend.send([text(other, "stop")])
        assert (await bystander).status_code == 200

        reading.set()
        assert "reads too slowly" in data_of((await slow).text)[-1]
        assert sum(map(len, written)) < 100_000

    run(scenario)


def test_a_body_that_never_ends_times_out(monkeypatch):
    async def trickle():
        while True:
            yield b" "
            await asyncio.sleep(0.01)

    async def scenario(engine):
        assert (
            "did not arrive"
            in refusal(await engine.http.post(COMPLETIONS, content=trickle()), 408)["message"]
        )

    monkeypatch.setattr("minisgl.server.bodies.MAX_BODY_SECONDS", 0.1)
    run(scenario)


def test_the_key_guards_a_route_that_is_added_later():
    async def scenario(engine):
        engine.app.get("/later")(lambda: "here")
        refusal(await engine.http.get("/later"), 401)
        assert (await engine.http.get("/later", headers={"x-api-key": "sesame"})).json() == "here"

    run(scenario, api_key="sesame")
