"""What a request may cost the HTTP process: waiting tokens, JSON values, bodies held at once, and files."""

import asyncio
import gc
import json
import resource
import select
import socket
import threading
from contextlib import ExitStack

import psutil
import pytest
import uvicorn
from fastapi import Response
from hypothesis import given, settings
from hypothesis import strategies as st

from minisgl.core.messages import Abort, Queued, TokenizerDone
from minisgl.server.http import json_size
from minisgl.server.http.connections import close_idle
from minisgl.server.protocols.openai import api as openai_api
from tests.server.calls import CHAT, COMPLETIONS, HI, assert_unharmed, open_request, refusal
from tests.server.engine_client.test_engine_seam import run, text
from tests.servers import Server, wait_until

ROUTES = {
    COMPLETIONS: {"prompt": "Hi"},
    CHAT: {"messages": HI},
    "/generate": {"text": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI},
    "/v1/messages/count_tokens": {"messages": HI},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}


async def soon(response):
    """A request that is wrongly accepted would wait for the engine for ever."""
    return await asyncio.wait_for(response, 30)


def test_a_prompt_counts_once_until_its_last_choice_starts():
    async def scenario(engine):
        first = engine.post(prompt=[5] * 60, n=3)
        ids = await engine.admit(60)
        second = engine.post(prompt=[5] * 40)
        [other] = await engine.admit(40)
        engine.frontend.send([text(ids[0], "stop"), text(ids[1], "stop"), text(other, "stop")])
        assert (await second).status_code == 200
        for stream in (False, True):
            response = await soon(engine.post(prompt=[5] * 41, stream=stream))
            assert "60 of 100 prompt tokens" in refusal(response, 429)["message"]
            assert response.headers["retry-after"] == "1"
        assert 'outcome="queue_full"} 2.0' in (await engine.http.get("/metrics")).text

        engine.frontend.send([text(ids[2])])  # it runs on
        while engine.client._waiting_tokens.total:
            await asyncio.sleep(0.01)
        engine.post(prompt=[5] * 41)
        assert await soon(engine.admit(41))
        assert not first.done()

    run(scenario, max_waiting_tokens=100)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_text_with_more_tokens_than_guessed_is_refused_and_aborted(stream):
    async def scenario(engine):
        engine.post(prompt=[5] * 60)
        await engine.admit(60)
        dense = engine.post(prompt="x" * 50, stream=stream)
        [id] = await engine.admit(50)
        refusal(await soon(dense), 429)
        assert await engine.scheduler.receive() == [Abort(id)]
        refusal(await soon(engine.post(prompt="x" * 200)), 429)  # the guess is enough
        engine.post(prompt=[5] * 40)
        assert (await soon(engine.tokenizer.receive())).prompt == [5] * 40

    run(scenario, max_waiting_tokens=100)


def test_one_prompt_is_accepted_when_none_waits_and_a_batch_over_the_limit_never():
    async def scenario(engine):
        error = refusal(await soon(engine.post(prompt=[[5] * 6] * 2)))
        assert (error["param"], "--max-waiting-tokens" in error["message"]) == ("prompt", True)
        batch = engine.post(prompt=["a", "b"], stream=True)
        await engine.admit(6), await engine.admit(6)
        assert refusal(await soon(batch)) == error
        for prompts, tokens in ((["x" * 200], 50), (["x" * 200] * 2, 5)):  # a high guess refuses nothing
            response = engine.post(prompt=prompts)
            engine.frontend.send([text(id, "stop") for _ in prompts for id in await engine.admit(tokens)])
            assert (await soon(response)).status_code == 200

    run(scenario, max_waiting_tokens=10)


def test_a_client_that_leaves_frees_its_tokens():
    async def scenario(engine):
        leaving = engine.post(prompt=[5] * 60)
        await engine.admit(60)
        leaving.cancel()
        await engine.scheduler.receive()
        engine.post(prompt=[5] * 60)
        assert await soon(engine.admit(60))

    run(scenario, max_waiting_tokens=100)


def test_an_echo_for_each_choice_is_bounded():
    async def scenario(engine):
        body = {"prompt": ["x" * 30_000] * 8, "n": 128}
        assert "echoed text" in refusal(await soon(engine.post(**body, echo=True)))["message"]
        engine.post(**body)
        assert len(await soon(engine.admit())) == 128

    run(scenario)


def counted(value):
    """Commas, and all that is no integer or null."""
    if not isinstance(value, list | dict):
        return 0, int(value is not None and type(value) is not int)
    inner = [counted(item) for item in (value.values() if isinstance(value, dict) else value)]
    keys = len(value) if isinstance(value, dict) else 0
    return max(0, len(value) - 1) + sum(one[0] for one in inner), 1 + keys + sum(one[1] for one in inner)


TRICKY = st.text('"\\,[{e\n猫', max_size=8)
VALUES = st.recursive(
    TRICKY | st.sampled_from([None, True, False, 7, 0.5]),
    lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(VALUES, st.integers(1, 9))
def test_values_are_counted_outside_strings_wherever_the_text_is_cut(value, piece):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_size, "_PIECE", piece)
        (size := json_size.JsonSize("body")).add(json.dumps(value))
    assert (size.values, size.objects) == counted(value)


def test_too_many_values_are_refused_on_every_route():
    many = {"2097152": "5," * 2**21, "524288": "[]," * 2**19}

    async def scenario(engine):
        for route, body in ROUTES.items():
            for limit, items in many.items():
                content = json.dumps(body)[:-1] + f', "ignored": [{items}0]}}'
                response = await soon(engine.http.post(route, content=content))
                assert response.status_code == 400
                assert f"body has more than {limit} JSON" in response.json()["error"]["message"]
        refusal(await soon(engine.http.post(route, content=content.encode("utf-16"))))

    run(scenario)


def test_json_inside_a_string_is_bounded_too():
    arguments = '{"a": [' + "[]," * 2**18 + "0]}"
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": arguments}
    chat = [{"role": "assistant", "tool_calls": [{"id": "1", "function": call}] * 2}]

    async def scenario(engine):
        for route, body in ((CHAT, {"messages": chat}), ("/v1/responses", {"input": [call] * 2})):
            assert refusal(await soon(engine.http.post(route, json=body)))["param"] in body
        assert refusal(await soon(engine.post(guided_json=" " * 2**21 + "{}")))["param"] == "guided_json"
        engine.post(prompt=arguments * 3)  # text that merely looks like JSON
        assert (await soon(engine.tokenizer.receive())).prompt == arguments * 3

    run(scenario)


def test_a_large_body_is_read_on_a_thread_and_means_the_same(monkeypatch):
    threads, collecting, parse = [], [], openai_api.parse

    def noting_parse(*arguments):
        threads.append(threading.current_thread())
        collecting.append(gc.isenabled())
        return parse(*arguments)

    async def scenario(engine):
        for bad in ({"temperature": float("nan")}, {"stop": "\ud83e"}, {"seed": 2**70}, {"top_p": 1.5}):
            small, large = [
                refusal(await engine.http.post(COMPLETIONS, content=json.dumps({"prompt": prompt} | bad)))
                for prompt in ("Hi", "Hi" * 100_000)
            ]
            assert small == large
            assert large["param"] in bad

    monkeypatch.setattr(openai_api, "parse", noting_parse)
    run(scenario)
    assert [thread is threading.main_thread() for thread in threads] == collecting == [True, False] * 4
    assert gc.isenabled()


def test_the_bodies_that_are_held_at_once_are_bounded(monkeypatch):
    async def scenario(engine):
        alone = engine.post(prompt="x" * 2_000_000)
        [id] = (await engine.tokenizer.receive()).ids
        engine.frontend.send(TokenizerDone(0))
        for prompt in ("x" * 100_000, [5] * 10_000):  # the second only once it is parsed
            assert "bodies" in refusal(await soon(engine.post(prompt=prompt)), 429)["message"]
        small = engine.post()
        [other] = await soon(engine.admit())
        engine.frontend.send([Queued(id, 2), text(id, "stop"), text(other, "stop")])
        assert (await alone).status_code == (await small).status_code == 200
        for _ in range(2):
            engine.post(prompt="x" * 400_000)
            assert await soon(engine.admit())

    monkeypatch.setattr("minisgl.server.http.body_budget._MIN_BYTES", 2**20)
    run(scenario, max_waiting_tokens=1000)


def test_a_connection_is_not_idle_once_its_next_request_has_begun():
    request = b"GET / HTTP/1.1\r\nHost: test\r\n\r\n"

    async def scenario():
        settings = uvicorn.Config(Response(), lifespan="off", log_config=None)
        settings.load()
        state, clients = uvicorn.server.ServerState(), []
        for _ in range(3):
            ours, theirs = socket.socketpair()
            protocol = settings.http_protocol_class(settings, state, {})
            await asyncio.get_running_loop().connect_accepted_socket(lambda made=protocol: made, theirs)
            reader, writer = await asyncio.open_connection(sock=ours)
            writer.write(request)
            await reader.readuntil(b"\r\n\r\n")
            clients.append((reader, writer))
        (_, idle), (_, half_read), (_, unread) = clients
        half_read.write(request[:5])
        await asyncio.sleep(0.01)
        unread.write(request)
        close_idle(state.connections)
        assert select.select([idle.get_extra_info("socket")], [], [], 0)[0]  # it has been told at once
        half_read.write(request[5:])
        assert [await soon(reader.read(12)) for reader, _ in clients] == [b"", *[b"HTTP/1.1 200"] * 2]
        for end in [*(writer for _, writer in clients), *(one.transport for one in state.connections)]:
            end.close()

    asyncio.run(scenario())


@pytest.mark.slow
def test_at_the_limit_on_files_connections_wait_and_streams_go_on(tiny_llama):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 200))

    with Server(tiny_llama, "--num-pages", 256, "--graph", 0, preexec_fn=limit_files) as server:
        assert psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE) == (200, 200)
        host, port = server.url.removeprefix("http://").split(":")
        body = {"prompt": "Hi", "max_tokens": 200, "ignore_eos": True, "stream": True}
        with ExitStack() as sockets:
            stream = sockets.enter_context(open_request(server.url, body))
            crowd = [sockets.enter_context(socket.create_connection((host, port), 60)) for _ in range(250)]
            server.wait_for_log("New connections wait")
            assert sum(line.startswith(b"data: [DONE]") for line in stream.makefile("rb")) == 1
            # Nobody hangs up, so the last are served only if the server closes those that it has answered.
            for connection in crowd:
                connection.sendall(b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n")
            assert {connection.recv(12) for connection in crowd} == {b"HTTP/1.1 200"}
        wait_until(lambda: psutil.Process(server.process.pid).num_fds() < 100, "the connections to close")
        assert_unharmed(server)
        assert server.log.count("New connections wait") == 1
