"""The frontend in this process, with the test in the engine's place, for what is hard to provoke."""

import asyncio
import json
import shutil
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import httpx2
import openai
import pytest

from minisgl.config import Config
from minisgl.core import EngineError
from minisgl.core.logprob import Logprob
from minisgl.core.messages import (
    Abort,
    Failed,
    Heartbeat,
    Queued,
    Ready,
    Status,
    Submission,
    TextOutput,
    TokenizerDone,
    Totals,
)
from minisgl.server.app import create_app
from minisgl.server.engine_client.client import EngineClient
from minisgl.server.engine_client.tokenizer_queue import TokenizerQueue
from minisgl.server.engine_client.watchdog import Watchdog
from minisgl.server.protocols.common import logprobs as logprob_shapes
from minisgl.transport import AsyncInbox, Outbox, make_socket_folder
from tests.server.calls import CHAT, COMPLETIONS, HI, data_of, refusal


class Engine:
    def __init__(self, cleanup, **flags):
        folder = make_socket_folder()
        cleanup.callback(shutil.rmtree, folder)
        self.client = EngineClient(
            Config("tiny", **flags),
            SimpleNamespace(sampling_defaults={}, spec=SimpleNamespace(vision=None, pooling=None)),
            folder,
        )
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

    async def admit(self, num_prompt_tokens=2):
        submission = await self.tokenizer.receive()
        self.frontend.send([Queued(id, num_prompt_tokens) for id in submission.ids])
        self.frontend.send(TokenizerDone(0))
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
        error = json.loads(data_of(response.text)[-1])["error"] if stream else refusal(response, 422)
        assert (error["type"], error["message"]) == ("server_error", "it crashes the workers")
        assert Abort(sibling) in await engine.scheduler.receive()
        assert (await bystander).json()["choices"][0]["text"] == "a"

    run(scenario)


def test_an_sdk_does_not_retry_a_request_that_crashes_the_workers():
    async def scenario(engine):
        http = httpx2.AsyncClient(transport=httpx2.ASGITransport(engine.app), trust_env=False)
        sdk = openai.AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="unused", http_client=http)
        call = asyncio.create_task(sdk.chat.completions.create(model="any", messages=HI))
        [id] = await engine.admit()
        engine.frontend.send([Failed(id, "it crashes the workers")])
        with pytest.raises(openai.APIStatusError, match="it crashes the workers"):
            await asyncio.wait_for(call, 30)  # a retry would get no answer

    run(scenario)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"stop_token_ids": [1] * 257}, "stop_token_ids"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
        ({"cache_salt": "x" * 257}, "cache_salt"),
        ({"prompt": ["Hi"] * 32, "n": 128, "logit_bias": dict.fromkeys(range(1024), 1)}, "prompt"),
        ({"n": 128, "regex": "x" * 200_000}, "n"),
    ],
    ids=["stop ids", "biases", "salt", "biases for each prompt", "a regex for each choice"],
)
def test_what_each_sequence_would_copy_is_bounded(body, param):
    async def scenario(engine):
        assert refusal(await engine.post(**body))["param"] == param
        biases = dict.fromkeys(range(1024), 1)
        engine.post(n=128, stop_token_ids=[1] * 256, logit_bias=biases, cache_salt="x" * 256)
        assert await engine.admit() == list(range(128))

    run(scenario)


def test_more_prompt_logprobs_than_the_limit_are_refused_before_the_stream():
    async def scenario(engine):
        response = engine.post(n=8, echo=True, logprobs=20, stream=True)
        ids = await engine.admit(num_prompt_tokens=32_000)
        assert "logprobs" in refusal(await response)["message"]
        assert await engine.scheduler.receive() == list(map(Abort, ids))

    run(scenario)


@pytest.mark.parametrize(
    ("context", "max_tokens", "granted"),
    [(8192, 1560, 1560), (8192, None, 1560), (1024, 10**6, 10**6), (1024, None, None)],
)
def test_the_logprobs_of_outputs_are_bounded(context, max_tokens, granted):
    body = {"messages": HI, "n": 128, "logprobs": True, "top_logprobs": 20, "stream": True}

    async def scenario(engine):
        engine.client.max_seq_len = 8192
        error = refusal(await engine.http.post(CHAT, json=body | {"max_tokens": 1561}))
        assert (error["param"], "1560 tokens each" in error["message"]) == ("logprobs", True)
        engine.client.max_seq_len = context
        waiting = asyncio.create_task(engine.http.post(CHAT, json=body | {"max_tokens": max_tokens}))
        assert (await engine.tokenizer.receive()).params.max_tokens == granted
        waiting.cancel()

    run(scenario)


MANY = [Logprob(97, -1.0, token_bytes=b"a")] * 1000
ECHOED = {"prompt": "Hi", "logprobs": 0, "echo": True}
GENERATED = {"text": "Hi", "return_logprob": True, "logprob_start_len": 0}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("route", "body", "prompt_logprobs"),
    [
        (COMPLETIONS, ECHOED, MANY),
        (CHAT, {"messages": HI, "prompt_logprobs": 0}, MANY),
        ("/generate", GENERATED | {"return_text_in_logprobs": True}, MANY),
        ("/v1/responses", {"input": "Hi", "top_logprobs": 1}, None),
    ],
)
def test_many_logprobs_are_not_formatted_on_the_event_loop(monkeypatch, route, body, prompt_logprobs, stream):
    threads, name = [], logprob_shapes._name

    def noting_name(token_bytes):
        threads.append(threading.current_thread())
        return name(token_bytes)

    async def scenario(engine):
        response = asyncio.create_task(engine.http.post(route, json=body | {"stream": stream}))
        [id] = await engine.admit()
        outputs = [TextOutput(id, "a", [97], None, 0, logprobs=MANY[:1]) for _ in range(300)]
        outputs[0].prompt_logprobs, outputs[-1].finish_reason = prompt_logprobs, "length"
        engine.frontend.send(outputs)
        assert (await response).text.count("-1.0") >= len(prompt_logprobs or outputs)

    monkeypatch.setattr(logprob_shapes, "_name", noting_name)
    run(scenario)
    # A stream formats each new token there, as its own name and as its only alternative's.
    assert threads.count(threading.main_thread()) <= (2 * 300 if stream else 0) < len(threads)


@pytest.mark.parametrize("route", [COMPLETIONS, "/tokenize"])
def test_a_prompt_whose_client_has_left_is_not_tokenized(route):
    async def leave_after(prompt, engine):
        messages = [{"type": "http.request", "body": json.dumps({"prompt": prompt}).encode()}]

        async def receive():
            await asyncio.sleep(0.01)
            return messages.pop() if messages else {"type": "http.disconnect"}

        scope = {"type": "http", "method": "POST", "path": route, "headers": [], "query_string": b""}
        await asyncio.wait_for(engine.app(scope, receive, asyncio.Queue().put), 30)

    async def scenario(engine):
        engine.post(prompt="a" * 10**6)
        await engine.tokenizer.receive()
        for _ in range(8):
            await leave_after("b" * 10**6, engine)
        engine.post(prompt="still here")
        engine.frontend.send(TokenizerDone(0))
        assert (await engine.tokenizer.receive()).prompt == "still here"

    run(scenario, max_running_requests=2, max_waiting_requests=2)


@pytest.mark.parametrize(
    ("effort", "given", "thinks"), [("none", None, False), ("low", None, True), ("low", False, False)]
)
def test_reasoning_effort_switches_thinking(effort, given, thinks):
    body = {"messages": HI, "reasoning_effort": effort, "chat_template_kwargs": {"enable_thinking": given}}

    async def scenario(engine):
        waiting = asyncio.create_task(engine.http.post(CHAT, json=body))
        chat = (await engine.tokenizer.receive()).prompt
        assert chat.template_kwargs == {"reasoning_effort": effort, "enable_thinking": thinks}
        waiting.cancel()

    run(scenario)


def test_a_burst_of_short_prompts_does_not_wait_for_the_tokenizers_replies():
    async def scenario(engine):
        engine.post(prompt=["word " * 100] * 256)
        for id in range(256):
            assert (await asyncio.wait_for(engine.tokenizer.receive(), 30)).ids == [id]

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


@pytest.mark.parametrize("silent", ["scheduler", "detokenizer", "tokenizer"])
def test_a_silent_process_fails_health_and_then_the_server(monkeypatch, silent):
    signs = {"scheduler": status()} | {role: Heartbeat(role, 0) for role in ("detokenizer", "tokenizer")}
    del signs[silent]

    async def scenario(engine):
        while not engine.watching.done():
            for sign in signs.values():
                engine.frontend.send(sign)
            await asyncio.sleep(0.01)
        assert f"the {silent} is stuck" in refusal(await engine.http.get("/health"), 503)["message"]
        with pytest.raises(EngineError, match=f"the {silent} is stuck"):
            await engine.watching

    monkeypatch.setattr("minisgl.server.engine_client.watchdog._UNHEALTHY_SECONDS", 1)
    monkeypatch.setattr("minisgl.server.engine_client.watchdog._GRACE_SECONDS", 0)
    run(scenario, step_timeout=1, num_tokenizer=1)


def test_a_long_tokenization_is_healthy_and_an_endless_one_is_not():
    def pass_seconds(count, watchdog):
        for _ in range(count):
            for role in ("scheduler", "detokenizer", "tokenizer"):
                watchdog.heard_from(role)
            watchdog.tick()
            watchdog.check_health()

    tokenizers = Mock(TokenizerQueue, __len__=lambda _: 1, is_busy=lambda _: True)
    watchdog = Watchdog(Config("tiny", step_timeout=1, num_tokenizer=1), tokenizers)
    pass_seconds(500, watchdog)
    watchdog.tokenizer_finished_one(0)
    pass_seconds(500, watchdog)
    with pytest.raises(EngineError, match="one prompt has taken"):
        pass_seconds(500, watchdog)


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

    monkeypatch.setattr("minisgl.server.http.bodies.MAX_BODY_SECONDS", 0.1)
    run(scenario)


def test_the_key_guards_a_route_that_is_added_later():
    async def scenario(engine):
        engine.app.get("/later")(lambda: "here")
        refusal(await engine.http.get("/later"), 401)
        assert (await engine.http.get("/later", headers={"x-api-key": "sesame"})).json() == "here"

    run(scenario, api_key="sesame")
