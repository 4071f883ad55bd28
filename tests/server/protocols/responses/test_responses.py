"""/v1/responses, as OpenAI's own client sees it."""

import json
from typing import Literal

import pydantic
import pytest

from minisgl.core.messages import Failed
from minisgl.core.tools import Tool, ToolOffer
from tests.server.calls import CHAT, HI, post, refusal
from tests.server.played import ONLY_ONE, THINKS_AND_CALLS, WEATHER, play, text_output
from tests.server.protocols.openai.test_openai_sdk import connect, openai

ROUTE = "/v1/responses"
TOOL = {"type": "function", "name": "weather", "parameters": WEATHER, "strict": True}
GREEDY = {"model": "any", "temperature": 0}


class Verdict(pydantic.BaseModel):
    answer: Literal["yes", "no"]


@pytest.fixture
def responses(server):
    with connect(server) as client:
        yield client.responses


def played(events, streamed=False, **fields):
    """The response or the stream's events, checked against the SDK's types; and the submission."""

    async def call(http):
        client = openai.AsyncOpenAI(
            base_url="http://127.0.0.1/v1",
            api_key="unused",
            max_retries=0,
            http_client=http,
            _strict_response_validation=True,
        )
        request = {"model": "any", "input": "Hi"} | fields
        if not streamed:
            return await client.responses.create(**request)
        async with client.responses.stream(**request) as stream:
            return [event async for event in stream]

    return play(call, events)


def test_it_says_what_a_chat_says_whole_or_streamed(server, responses):
    messages = [{"role": "system", "content": "Be brief"}, *HI]
    chat = post(server, CHAT, messages=messages, max_tokens=6, **GREEDY)
    request = GREEDY | {"instructions": "Be brief", "input": "Hi", "max_output_tokens": 6}
    whole = responses.create(**request)
    assert whole.output_text == chat["choices"][0]["message"]["content"]
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert whole.usage.total_tokens == chat["usage"]["total_tokens"]
    assert whole.usage.input_tokens_details.cached_tokens > 0
    with responses.stream(**request) as stream:
        events = list(stream)
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == events[-1].response.output_text == whole.output_text
    assert events[-1].type == "response.incomplete"


def test_events_are_named_and_numbered_and_there_is_no_done(server):
    text = server.http.post(ROUTE, json={"input": "Hi", "max_output_tokens": 3, "stream": True}).text
    for number, event in enumerate(text.removesuffix("\n\n").split("\n\n")):
        name, data = event.split("\n")
        data = json.loads(data.removeprefix("data: "))
        assert (name, data["sequence_number"]) == (f"event: {data['type']}", number)


def test_the_helpers_parse_a_schema(responses):
    request = GREEDY | {"input": "Hi", "text_format": Verdict}
    parsed = responses.parse(**request).output_parsed
    assert isinstance(parsed, Verdict)
    with responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == parsed


def test_a_forced_call_is_parsed_and_can_be_answered(custom_server):
    tool = {"type": "function", "name": "f", "parameters": ONLY_ONE, "strict": True}
    choice = {"tool_choice": {"type": "function", "name": "f"}, "parallel_tool_calls": False}
    with connect(custom_server) as client:
        with client.responses.stream(input="Hi", tools=[tool], **choice, **GREEDY) as stream:
            [call] = stream.get_final_response().output
        assert (call.name, call.parsed_arguments) == ("f", {"a": 1})
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Noted"}
        assert client.responses.create(input=[*HI, call, result], max_output_tokens=1, **GREEDY).output


def test_logprobs_spell_the_text(responses):
    response = responses.parse(input="Hi", text_format=Verdict, top_logprobs=2, **GREEDY)
    [part] = response.output[0].content
    assert b"".join(bytes(entry.bytes) for entry in part.logprobs).startswith(part.text.encode())
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {2}


def test_bad_requests_name_their_field(server):
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
    for fields, param in [
        ({"conversation": "conv_1"}, "conversation"),
        ({"input": [{"type": "item_of_tomorrow"}]}, "input[0]"),
        ({"input": [{"type": "function_call", "name": "weather"}]}, "input[0]"),
        (
            {"input": [*HI, {"type": "function_call", "call_id": "c", "name": "f", "arguments": "[]"}]},
            "input[1]",
        ),
        ({"input": [image]}, "input[0].content[0]"),
        ({"input": []}, "input"),
        ({"input": "long " * 100}, "input"),
        ({"max_output_tokens": -5}, "max_output_tokens"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"background": True}, "background"),
        ({"n": 2}, "n"),
        ({"grammar": 'root ::= "a"'}, "grammar"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"reasoning": {"mode": "pro"}}, "reasoning"),
        ({"reasoning": {"experimental": {"persistent": {"deadline": "24h"}}}}, "reasoning"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options"),
        ({"tools": [{"type": "tool_of_tomorrow"}]}, "tools"),
        ({"tools": [TOOL, TOOL]}, "tools"),
        (
            {"tools": [TOOL | {"name": "a__weather"}, {"type": "namespace", "name": "a", "tools": [TOOL]}]},
            "tools",
        ),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}, "text.format"),
    ]:
        response = server.http.post(ROUTE, json={"input": "Hi", "stream": True} | fields)
        assert refusal(response)["param"] == param, fields


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_reasoning_text_and_calls_are_items_in_turn(streamed):
    reply, _ = played(THINKS_AND_CALLS, streamed, tools=[TOOL])
    response = reply[-1].response if streamed else reply
    reasoning, message, *calls = response.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Two cities.", "Let me look.")
    assert [(call.call_id, call.name, call.arguments) for call in calls] == [
        ("call_a", "weather", '{"city": "Oslo"}'),
        ("call_b", "weather", '{"city": "Rome"}'),
    ]
    assert (response.status, response.usage.output_tokens_details.reasoning_tokens) == ("completed", 2)
    if streamed:
        joined = [""] * 4
        for event in reply:
            if event.type.endswith(".delta"):
                joined[event.output_index] += event.delta
        assert joined == ["Two cities.", "Let me look.", *(call.arguments for call in calls)]
        done = [event.item.id for event in reply if event.type == "response.output_item.done"]
        assert done == [item.id for item in response.output]


def test_output_items_go_back_in_as_one_turn():
    response, _ = played(THINKS_AND_CALLS)
    result = {"type": "function_call_output", "call_id": "call_a", "output": "Snow"}
    history = [*HI, *response.output[:3], result]
    _, submission = played(
        [text_output("", "stop")], input=history, tools=[TOOL], reasoning={"effort": "none"}
    )
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    assert submission.prompt.messages == [
        *HI,
        {
            "role": "assistant",
            "content": "Let me look.",
            "reasoning_content": "Two cities.",
            "tool_calls": [{"id": "call_a", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "call_a", "content": "Snow"},
    ]
    assert submission.prompt.tools == ToolOffer([Tool("weather", "", WEATHER, strict=True)])
    assert submission.prompt.template_kwargs["enable_thinking"] is False


@pytest.mark.parametrize(("streamed", "kind"), [(False, openai.BadRequestError), (True, openai.APIError)])
def test_a_grammar_that_fails_midway_is_the_requests_fault(streamed, kind):
    with pytest.raises(kind, match="too complex") as raised:
        played([text_output("{"), Failed(0, "too complex", "text.format")], streamed)
    assert (raised.value.type, raised.value.param) == ("invalid_request_error", "text.format")
