"""Harmony through a real server and the SDKs, with a tiny Llama whose words are known in advance."""

import json
import subprocess

import anthropic
import openai
import pytest
import safetensors.torch
import torch

from minisgl import LLM
from tests.checkpoints import edit_json
from tests.server.played import WEATHER
from tests.server.scripted import write_scripted_checkpoint
from tests.servers import PATIENCE, Server
from tests.text.harmony.gpt_oss import harmony_tokenizer

pytestmark = pytest.mark.slow

ARGUMENTS, ANSWER, TO_WEATHER = '{"city":"Oslo"}', "It is fine.", "commentary to=functions.weather "
SCRIPTS = [
    [
        "<|end|>",
        "<|start|>",
        "assistant",
        "<|channel|>",
        "analysis",
        "<|message|>",
        "Let me",
        " think.",
        "<|end|>",
    ],
    ["final", "<|message|>"],
    [TO_WEATHER, "<|constrain|>", "json", "<|message|>"],
    [ARGUMENTS, "<|call|>"],
    [ANSWER, "<|return|>"],
]
# A header and a body that replace the thought's, and how much each word in the context speaks for them.
BRANCHES = [
    ("final", ANSWER, {"Reasoning: ": -1, " think.": 2, "Sunny": 9}),
    (TO_WEATHER, ARGUMENTS, {"Reasoning: ": -4, " think.": 4, "Forecasts": 2}),
]
FLAGS = ("--num-pages", 4096, "--dtype", "float32")
ASK = {"role": "user", "content": "Oslo?"}
TOOL = {"name": "weather", "description": "Forecasts", "parameters": WEATHER}
CHAT_TOOLS = [{"type": "function", "function": TOOL}]


def write_harmony_checkpoint(folder):
    """It thinks, calls `weather` if that is offered and has not said "Sunny", and else answers."""
    words = [word for script in SCRIPTS for word in script if not word.startswith("<|")]
    tokenizer = harmony_tokenizer(*words, "Reasoning: ", "Sunny", "Forecasts")
    id_of = tokenizer.convert_tokens_to_ids
    scripts = [id_of(script) for script in SCRIPTS]
    write_scripted_checkpoint(folder, scripts, tokenizer, max_position_embeddings=4096, eos_token_id=None)
    edit_json(folder / "generation_config.json", eos_token_id=id_of("<|end|>"), top_k=1)

    files = {path: safetensors.torch.load_file(path) for path in folder.glob("*.safetensors")}
    weights = {name: tensor for tensors in files.values() for name, tensor in tensors.items()}
    queries, values, output = (weights[f"model.layers.0.self_attn.{name}_proj.weight"] for name in "qvo")
    head = weights["lm_head.weight"]
    queries.zero_()  # so attention averages the context
    values.zero_()
    for index, (header, body, votes) in enumerate(BRANCHES):
        spare = -1 - index  # a dimension that no token's embedding has
        values[index, id_of(list(votes))] = torch.tensor([*map(float, votes.values())])
        output[spare, index] = 0.1
        head[id_of([header, body]), spare] = 1
        head[id_of(header), id_of("<|channel|>")] = head[id_of(body), id_of("<|message|>")] = 3
    for path, tensors in files.items():
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_harmony_checkpoint(tmp_path_factory.mktemp("harmony"))


@pytest.fixture(scope="module")
def served(checkpoint):
    parsers = ("--tool-call-parser", "openai", "--reasoning-parser", "openai_gptoss")
    with Server(checkpoint, *FLAGS, *parsers, "--page-size", 1) as server:
        yield server


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(served):
    with anthropic.Anthropic(base_url=served.url, api_key="unused", max_retries=0) as client:
        yield client


def test_a_tool_loop_in_chat_completions_finds_its_reasoning_in_the_cache(client):
    request = {"model": "any", "tools": CHAT_TOOLS, "max_tokens": 50}
    first = client.chat.completions.create(messages=[ASK], **request)
    message = first.choices[0].message
    [call] = message.tool_calls
    assert (message.reasoning_content, first.choices[0].finish_reason) == ("Let me think.", "tool_calls")
    assert (call.function.name, call.function.arguments) == ("weather", ARGUMENTS) and not message.content

    messages = [ASK, message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(messages=messages, **request, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    # The thought's five tokens, and three more up to the call's header.
    assert last.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens + 8


def test_a_tool_loop_in_responses(client):
    request = {"model": "any", "tools": [{"type": "function", **TOOL}], "max_output_tokens": 50}
    with client.responses.stream(input="Bergen?", **request) as stream:
        first = stream.get_final_response()
    thought, call = first.output
    assert (thought.content[0].text, call.name, call.arguments) == ("Let me think.", "weather", ARGUMENTS)
    assert first.usage.output_tokens_details.reasoning_tokens == 2
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    second = client.responses.create(input=[result], previous_response_id=first.id, **request)
    assert second.output_text == ANSWER
    assert second.usage.input_tokens_details.cached_tokens == first.usage.input_tokens + 8


def test_a_tool_loop_on_anthropics_route(claude):
    tool = {"name": "weather", "description": "Forecasts", "input_schema": WEATHER}
    thinking = {"type": "enabled", "budget_tokens": 1024}
    request = {"model": "any", "max_tokens": 2000, "tools": [tool], "thinking": thinking}
    ask = {"role": "user", "content": "Molde?"}  # which no other test has left in the cache
    with claude.messages.stream(messages=[ask], **request) as stream:
        first = stream.get_final_message()
    thought, call = first.content
    assert (thought.thinking, call.input, first.stop_reason) == (
        "Let me think.",
        {"city": "Oslo"},
        "tool_use",
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    messages = [ask, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = claude.messages.create(messages=messages, **request)
    assert ([block.text for block in second.content], second.stop_reason) == ([ANSWER], "end_turn")
    prompt_tokens = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens == prompt_tokens + 8


@pytest.mark.parametrize(
    ("fields", "reasoning", "content"),
    [
        ({}, "Let me think.", ANSWER),
        ({"tools": CHAT_TOOLS, "tool_choice": "none", "guided_choice": [ANSWER]}, "Let me think.", ANSWER),
        ({"guided_choice": ["No"]}, "Let me think.", "No"),
        ({"guided_choice": ["No"], "thinking_token_budget": 1}, "Let me", "No"),
        ({"stop": ["final", " fine"]}, "Let me think.", "It is"),
        ({"max_tokens": 9}, "Let me think.", ""),
    ],
)
def test_a_chat_under_constraints(served, fields, reasoning, content):
    reply = served.http.post("/v1/chat/completions", json={"messages": [ASK], "max_tokens": 50} | fields)
    message = reply.json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"] or "") == (reasoning, content)


def test_a_named_tool_is_called_after_the_reasoning(client):
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"]}
    tools = [*CHAT_TOOLS, {"type": "function", "function": {"name": "other", "parameters": schema}}]
    named = {"type": "function", "function": {"name": "other"}}
    reply = client.chat.completions.create(model="any", messages=[ASK], tools=tools, tool_choice=named)
    message = reply.choices[0].message
    [call] = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("other", {"a": 1})
    assert message.reasoning_content == "Let me think."


def test_each_protocols_effort_reaches_the_template(client, claude):
    def prompt_lengths(effort):
        request = {"model": "any", "max_tokens": 1, "messages": [ASK]}
        chat = client.chat.completions.create(**request, reasoning_effort=effort)
        response = client.responses.create(model="any", input=[ASK], reasoning={"effort": effort})
        counted = claude.messages.count_tokens(
            model="any", messages=[ASK], thinking={"type": "adaptive"}, output_config={"effort": effort}
        )
        return {chat.usage.prompt_tokens, response.usage.input_tokens, counted.input_tokens}

    [low] = prompt_lengths("low")
    assert prompt_lengths("xhigh") == {low + len("high") - len("low")}


def test_the_format_is_found_in_python(checkpoint):
    with LLM(str(checkpoint), dtype="float32", num_pages=256) as llm:
        [output] = llm.chat([ASK], {"max_tokens": 50, "temperature": 0}, tools=CHAT_TOOLS)
    assert output["reasoning"] == "Let me think."
    assert [call["function"] for call in output["tool_calls"]] == [
        {"name": "weather", "arguments": ARGUMENTS}
    ]


def test_the_shell_shows_only_answers(checkpoint):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Server(checkpoint, "--shell", *FLAGS, wait=False, **pipes) as shell:
        replies, _ = shell.process.communicate(b"Oslo?\nRome?\n", PATIENCE)
    assert replies.decode().splitlines() == [ANSWER, ANSWER]
