"""/v1/messages, as Anthropic's own client sees it."""

import asyncio
import json
from typing import Literal

import pydantic
import pytest

from minisgl.core.messages import Failed
from minisgl.core.tools import Tool, ToolCall, ToolOffer
from tests.server.calls import CHAT, HI, post
from tests.server.engine_client.test_engine_seam import run
from tests.server.played import ONLY_ONE, THINKS_AND_CALLS, WEATHER, play, text_output

anthropic = pytest.importorskip("anthropic")

ROUTE = "/v1/messages"
TOOL = {"name": "weather", "input_schema": WEATHER, "strict": True}
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}
whole_and_streamed = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


class Verdict(pydantic.BaseModel):
    answer: Literal["yes", "no"]


def connect(server):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0, http_client=http)


@pytest.fixture
def messages(server):
    with connect(server) as client:
        yield client.messages


def ask(messages, streamed, /, **fields):
    request = GREEDY | {"messages": HI, "max_tokens": 100} | fields
    if not streamed:
        return messages.parse(**request)
    with messages.stream(**request) as stream:
        return stream.get_final_message()


def played(events, streamed=False, **fields):
    """The message, and the submission."""

    async def call(http):
        client = anthropic.AsyncAnthropic(
            base_url="http://127.0.0.1", api_key="unused", max_retries=0, http_client=http
        )
        request = {"model": "any", "messages": HI, "max_tokens": 9} | fields
        if not streamed:
            return await client.messages.create(**request)
        async with client.messages.stream(**request) as stream:
            return await stream.get_final_message()

    return play(call, events)


def error_type(response, status):
    body = response.json()
    assert (response.status_code, body["type"], body["error"].keys()) == (
        status,
        "error",
        {"type", "message"},
    )
    return body["error"]["type"]


@whole_and_streamed
def test_it_says_and_counts_what_a_chat_does(server, messages, streamed):
    chat = post(
        server, CHAT, messages=[{"role": "system", "content": "A\nB"}, *HI], max_tokens=6, temperature=0
    )
    system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in "AB"]
    message = ask(messages, streamed, system=system, max_tokens=6)
    assert [block.text for block in message.content] == [chat["choices"][0]["message"]["content"]]
    usage = message.usage
    assert (message.stop_reason, usage.output_tokens) == ("max_tokens", 6)
    counted = messages.count_tokens(model="any", system=system, messages=HI).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == counted == chat["usage"]["prompt_tokens"]
    assert usage.cache_read_input_tokens > 0


@whole_and_streamed
def test_a_stop_sequence_is_reported(messages, streamed):
    message = ask(messages, streamed, stop_sequences=["aa"], extra_body={"logit_bias": {"97": 100}})
    assert (message.stop_reason, message.stop_sequence, message.content[0].text) == (
        "stop_sequence",
        "aa",
        "",
    )


def test_a_prefill_is_continued(messages):
    def count(*turns):
        return messages.count_tokens(model="any", messages=[*HI, *turns]).input_tokens

    assert count({"role": "assistant", "content": "Well"}) == count() + len("Well")
    assert count({"role": "assistant", "content": ""}) == count()


@whole_and_streamed
def test_the_helpers_parse_a_schema(messages, streamed):
    message = ask(messages, streamed, output_format=Verdict)
    assert isinstance(message.parsed_output, Verdict)
    assert message.stop_reason == "end_turn"


@whole_and_streamed
def test_a_forced_call_can_be_answered(custom_server, streamed):
    choice = {"type": "tool", "name": "f", "disable_parallel_tool_use": True}
    with connect(custom_server) as client:
        message = ask(
            client.messages, streamed, tools=[{"name": "f", "input_schema": ONLY_ONE}], tool_choice=choice
        )
        [call] = message.content
        assert (message.stop_reason, call.name, call.input) == ("tool_use", "f", {"a": 1})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Noted"}
        history = [*HI, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        assert ask(client.messages, streamed, messages=history, max_tokens=1).usage.output_tokens == 1


def test_bad_requests_are_refused_in_anthropics_shape(server):
    for fields, word in [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": "long " * 100}]}, "prompt is too long"),
        ({"max_tokens": -5}, "max_tokens"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool"}}, "tool_choice"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}},
            "output_config",
        ),
    ]:
        response = server.http.post(ROUTE, json={"messages": HI, "stream": True} | fields)
        assert error_type(response, 400) == "invalid_request_error"
        assert word in response.json()["error"]["message"]
    assert error_type(server.http.post(f"{ROUTE}/count_tokens", content="{"), 400) == "invalid_request_error"
    assert error_type(server.http.post(f"{ROUTE}/batches"), 404) == "not_found_error"


def test_the_guards_refuse_in_anthropics_shape():
    async def scenario(engine):
        def send(**headers):
            return asyncio.create_task(engine.http.post(ROUTE, json={"messages": HI}, headers=headers))

        assert error_type(await send(), 401) == "authentication_error"
        engine.http.headers["x-api-key"] = "sesame"
        assert error_type(await send(**{"content-length": str(2**30)}), 413) == "request_too_large"
        admitted = [send(), send()]
        for _ in admitted:
            await engine.admit()
        assert error_type(await send(), 429) == "rate_limit_error"
        engine.client.stop("the scheduler died")
        for task in admitted:
            assert error_type(await task, 503) == "api_error"

    run(scenario, api_key="sesame", max_running_requests=1, max_waiting_requests=1)


@pytest.mark.parametrize(("param", "kind"), [(None, "api_error"), ("tools", "invalid_request_error")])
def test_a_stream_that_fails_raises(param, kind):
    with pytest.raises(anthropic.APIStatusError) as raised:
        played([text_output("a"), Failed(0, "it broke", param)], streamed=True)
    assert raised.value.body == {"type": "error", "error": {"type": kind, "message": "it broke"}}


@whole_and_streamed
def test_thinking_text_and_calls_are_blocks_in_turn(streamed):
    message, submission = played(THINKS_AND_CALLS, streamed, thinking={"type": "adaptive"})
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Two cities.", "Let me look.", "tool_use")
    assert [(call.id, call.input) for call in calls] == [
        ("call_a", {"city": "Oslo"}),
        ("call_b", {"city": "Rome"}),
    ]
    assert submission.prompt.template_kwargs == {"enable_thinking": True}
    message, _ = played(THINKS_AND_CALLS, streamed, thinking={"type": "adaptive", "display": "omitted"})
    assert message.content[0].thinking == ""


@whole_and_streamed
def test_a_call_may_be_cut_off(streamed):
    message, _ = played(
        [text_output("", "length", tool_calls=[ToolCall(0, "call_a", "weather", '{"ci')])], streamed
    )
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


@pytest.mark.parametrize(
    ("written", "given"),
    [("{'city': 1}", {"INVALID_JSON": "{'city': 1}"}), (f'{{"n": {10**30}}}', {"n": 10**30})],
    ids=["not JSON", "beyond 64 bits"],
)
def test_odd_arguments_reach_the_client_and_come_back(written, given):
    message, _ = played([text_output("", "stop", tool_calls=[ToolCall(0, "call_a", "weather", written)])])
    assert (message.stop_reason, message.content[0].input) == ("tool_use", given)
    history = [*HI, {"role": "assistant", "content": message.content}]
    _, submission = played([text_output("", "stop")], messages=history)
    assert json.loads(submission.prompt.messages[1]["tool_calls"][0]["function"]["arguments"]) == given


def test_text_amid_a_call_does_not_split_it():
    events = [THINKS_AND_CALLS[3], text_output("Done", "stop", tool_calls=[ToolCall(0, arguments='"Oslo"}')])]
    call, text = played(events, streamed=True)[0].content
    assert (call.input, text.text) == ({"city": "Oslo"}, "Done")


def test_blocks_go_back_in_as_chat_messages():
    message, _ = played(THINKS_AND_CALLS)
    result = {
        "type": "tool_result",
        "tool_use_id": "call_a",
        "content": [{"type": "text", "text": "No such city"}],
    }
    history = [
        *HI,
        {"role": "assistant", "content": message.content[:3]},
        {"role": "user", "content": [result | {"is_error": True}, {"type": "text", "text": "Well?"}]},
    ]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    _, submission = played([text_output("", "stop")], messages=history, tools=[TOOL], tool_choice=choice)
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    assert submission.prompt.messages == [
        *HI,
        {
            "role": "assistant",
            "content": "Let me look.",
            "reasoning_content": "Two cities.",
            "tool_calls": [{"id": "call_a", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "call_a", "content": "Error: No such city"},
        {"role": "user", "content": "Well?"},
    ]
    assert submission.prompt.tools == ToolOffer(
        [Tool("weather", "", WEATHER, strict=True)], "required", parallel=False
    )
    assert submission.prompt.template_kwargs == {"enable_thinking": False}
