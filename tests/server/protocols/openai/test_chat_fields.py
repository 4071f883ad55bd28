"""Fields of the chat, text and /generate routes that other servers' clients send."""

import asyncio
import json

import httpx
import pytest

from minisgl.core.tools import ToolCall
from minisgl.server.protocols.common.sampling_fields import UNSUPPORTED_SAMPLING
from tests.checkpoints import EOS, byte_tokenizer
from tests.server.calls import CHAT, COMPLETIONS, HI, complete, data_of, post, refusal, stream
from tests.server.engine_client.test_engine_seam import run
from tests.server.played import THINKS_AND_CALLS, WEATHER, play, text_output

SAYS_AAA = {"max_tokens": 3, "logit_bias": {"97": 100}}
FUNCTION = {"type": "function", "function": {"name": "weather", "parameters": WEATHER}}
CUSTOM = {"type": "custom", "custom": {"name": "patch", "description": "Edits a file"}}


def chat(events=None, **body):
    """The response when the model says `events`, and the submission."""
    body = {"messages": HI} | body
    return play(
        lambda http: http.post(f"http://127.0.0.1{CHAT}", json=body), events or [text_output("a", "stop")]
    )


def deltas(response):
    return [json.loads(data)["choices"][0]["delta"] for data in data_of(response.text)]


@pytest.mark.parametrize("prompt", [{"messages": HI}, {"prompt": "Hi"}], ids=["chat", "text"])
def test_token_ids_come_whole_and_streamed(server, prompt):
    route = CHAT if "messages" in prompt else COMPLETIONS
    body = prompt | {"n": 2, "max_tokens": 6, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    expected = post(server, "/tokenize", **prompt)["tokens"]
    whole, chunks = post(server, route, **body), stream(server, route, **body)
    if route == CHAT:
        assert whole["prompt_token_ids"] == chunks[0]["prompt_token_ids"] == expected
        assert not any("prompt_token_ids" in chunk for chunk in chunks[1:])
    for choice in whole["choices"]:
        own = [one for chunk in chunks for one in chunk["choices"] if one["index"] == choice["index"]]
        assert [token for one in own for token in one.get("token_ids", ())] == choice["token_ids"]
        assert len(choice["token_ids"]) == 6
        if route == COMPLETIONS:
            assert choice["prompt_token_ids"] == expected
            assert [one.get("prompt_token_ids") for one in own] == [expected] + [None] * (len(own) - 1)
    assert "token_ids" not in str(post(server, route, **prompt, max_tokens=1))


def test_logprobs_can_name_tokens_by_id(server):
    asked = SAYS_AAA | {"return_tokens_as_token_ids": True}
    logprobs = complete(server, "Hi", logprobs=0, **asked)["logprobs"]
    assert (
        logprobs["tokens"]
        == [name for top in logprobs["top_logprobs"] for name in top]
        == ["token_id:97"] * 3
    )
    [choice] = post(server, CHAT, messages=HI, logprobs=True, top_logprobs=1, **asked)["choices"]
    entry = choice["logprobs"]["content"][0]
    assert (entry["token"], entry["bytes"]) == ("token_id:97", [97])
    assert entry["top_logprobs"][0]["token"].startswith("token_id:")


def test_continuous_usage_is_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = stream(server, CHAT, messages=HI, stream_options=options, **SAYS_AAA)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 1, 2, 3, 3, 3]


def test_an_echo_of_ids_keeps_special_tokens(server):
    text = f"Hi{byte_tokenizer().decode([EOS])}Yo"
    for prompt in (text, [*b"Hi", EOS, *b"Yo"]):
        assert complete(server, prompt, echo=True, max_tokens=0)["text"] == text


def test_nothing_is_streamed_before_the_first_token():
    async def scenario(engine):
        sent = asyncio.Queue()

        async def watched(scope, receive, send):
            async def tell(message):
                sent.put_nowait(message.get("body"))
                await send(message)

            await engine.app(scope, receive, tell)

        http = httpx.AsyncClient(transport=httpx.ASGITransport(watched), base_url="http://127.0.0.1")
        response = asyncio.create_task(http.post(CHAT, json={"messages": HI, "stream": True}))
        await engine.admit()
        assert await sent.get() is None  # the headers
        engine.frontend.send([text_output("a", "stop")])
        first_write = await sent.get()
        assert b'"role":"assistant"' in first_write
        assert b'"content":"a"' in first_write
        await response

    run(scenario)


def test_reasoning_has_both_names_unless_it_is_unwanted():
    message = chat(THINKS_AND_CALLS)[0].json()["choices"][0]["message"]
    assert message["reasoning"] == message["reasoning_content"] == "Two cities."
    assert deltas(chat(THINKS_AND_CALLS, stream=True)[0])[1] == dict.fromkeys(
        ("reasoning_content", "reasoning"), "Two "
    )
    for unwanted in ({"include_reasoning": False}, {"reasoning": {"exclude": True}, "stream": True}):
        assert "reasoning" not in chat(THINKS_AND_CALLS, **unwanted)[0].text


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low", "enable_thinking": True}),
        ({"reasoning": {"enabled": False}}, {"enable_thinking": False}),
        ({"thinking": False}, {"enable_thinking": False}),
        ({"thinking": {"type": "adaptive"}}, {"enable_thinking": True}),
        (
            {"thinking": {"type": "enabled", "clear_thinking": False}},
            {"enable_thinking": True, "clear_thinking": False},
        ),
        ({"verbosity": "low"}, {"verbosity": "low"}),
        ({"documents": [{"text": "Oslo is wet"}]}, {"documents": [{"text": "Oslo is wet"}]}),
    ],
)
def test_fields_that_are_template_variables(fields, variables):
    assert chat(**fields)[1].prompt.template_kwargs == variables


def test_the_thinking_field_gives_a_budget():
    assert chat(thinking={"type": "enabled", "budget_tokens": 9})[1].params.thinking_token_budget == 9


def test_other_servers_names_for_our_fields():
    _, sent = chat(n_predict=7, repeat_penalty=1.5, repeat_last_n=-1, no_stop_trim=True, extra_key="mine")
    assert (sent.params.max_tokens, sent.params.repetition_penalty, sent.cache_salt) == (7, 1.5, "mine")
    assert sent.params.include_stop_str_in_output
    assert chat(n_predict=-1, max_tokens=5, repeat_last_n=64)[1].params.max_tokens == 5
    for budget in ({"reasoning_budget_tokens": 9}, {"reasoning": {"max_tokens": 9}}):
        assert chat(**budget)[1].params.thinking_token_budget == 9


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": 'root ::= "a"'},
        {"lora_path": "french"},
        {"input_ids": [5]},
        {"typical_p": 0.9},
        {"mirostat": 2},
        {"separate_reasoning": False},
        {"repeat_last_n": 64, "repeat_penalty": 1.1},
        {"n_predict": 5, "max_tokens": 6},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_would_change_the_answer_is_refused(shared_server, fields):
    error = refusal(shared_server.http.post(CHAT, json={"messages": HI} | fields))
    assert error["param"] == next(iter(fields))


def test_every_neutral_value_passes(server):
    plain = complete(server, "Hi", seed=1)
    for at in (0, -1):
        idle = {field: values[at] if values else None for field, values in UNSUPPORTED_SAMPLING.items()}
        assert complete(server, "Hi", seed=1, **idle | {"typical_p": 1.0, "dry_multiplier": 0.0}) == plain


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_offer(mode):
    allowed = {"mode": mode, "tools": [{"type": "custom", "custom": {"name": "patch"}}]}
    _, sent = chat(tools=[FUNCTION, CUSTOM], tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    offer = sent.prompt.tools
    assert ([tool.name for tool in offer.tools], offer.choice) == (["patch"], mode)


@pytest.mark.parametrize(
    "allowed",
    [
        {"mode": "auto", "tools": [CUSTOM]},
        {"mode": "required", "tools": []},
        {"mode": "some", "tools": []},
        5,
    ],
)
def test_bad_allowed_tools_are_refused(shared_server, allowed):
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    response = shared_server.http.post(
        CHAT, json={"messages": HI, "tools": [FUNCTION], "tool_choice": choice}
    )
    assert refusal(response)["param"] == "tool_choice"


def test_a_custom_tools_call_comes_in_its_own_shape_and_goes_back():
    events = [
        text_output(tool_calls=[ToolCall(0, "call_a", "patch", '{"input": "+a')]),
        text_output(tool_calls=[ToolCall(0, arguments='\\n-b"}'), ToolCall(1, "call_b", "weather", "{}")]),
        text_output(finish_reason="length", tool_calls=[ToolCall(2, "call_c", "patch", '{"inp')]),
    ]
    calls = [
        {"id": "call_a", "type": "custom", "custom": {"name": "patch", "input": "+a\n-b"}},
        {"id": "call_b", "type": "function", "function": {"name": "weather", "arguments": "{}"}},
        {"id": "call_c", "type": "custom", "custom": {"name": "patch", "input": '{"inp'}},
    ]
    message = chat(events, tools=[FUNCTION, CUSTOM])[0].json()["choices"][0]["message"]
    assert message["tool_calls"] == calls
    streamed = deltas(chat(events, tools=[FUNCTION, CUSTOM], stream=True)[0])
    assert [call for delta in streamed for call in delta.get("tool_calls", ())] == [
        {"index": index} | call for index, call in enumerate(calls)
    ]
    past = chat(messages=[*HI, message])[1].prompt.messages[1]["tool_calls"][0]
    function = {"name": "patch", "arguments": {"input": "+a\n-b"}}
    assert past == {"id": "call_a", "type": "function", "function": function}


def test_tokenize_counts_custom_tools_as_chat_does(custom_server):
    body = {"messages": HI, "tools": [CUSTOM]}
    usage = post(custom_server, CHAT, **body, max_tokens=1)["usage"]
    assert post(custom_server, "/tokenize", **body)["count"] == usage["prompt_tokens"]


def test_generate_takes_sampling_params_for_each_prompt(server):
    each = [{"max_new_tokens": 2, "logit_bias": {"97": 100}}, {"choice": ["bcd"]}]
    replies = post(server, "/generate", text=["Hi", "Yo"], sampling_params=each)
    assert [reply["text"] for reply in replies] == ["aa", "bcd"]
    replies = post(
        server, "/generate", input_ids=[[5], [6]], sampling_params=[one | {"n": 2} for one in each]
    )
    assert [reply["text"] for reply in replies] == ["aa", "aa", "bcd", "bcd"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"sampling_params": [{}]}, "sampling_params"),
        ({"sampling_params": [{}, 5]}, "sampling_params"),
        ({"sampling_params": [{}, {"n": 2}]}, "n"),
        ({"sampling_params": [{}, {"top_p": 2}]}, "top_p"),
        ({"sampling_params": [{}, {}], "seed": 1}, "seed"),
    ],
)
def test_a_bad_list_of_sampling_params_is_refused(shared_server, fields, param):
    assert (
        refusal(shared_server.http.post("/generate", json={"text": ["Hi", "Yo"]} | fields))["param"] == param
    )
