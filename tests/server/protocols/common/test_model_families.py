"""A tool loop in each family's format, through the SDKs, on a server whose model's words are known."""

import json
import re

import anthropic
import openai
import pytest
from tokenizers import AddedToken

from tests.server.scripted import write_scripted_checkpoint
from tests.servers import Server
from tests.text.formats.families import FAMILIES, GLM, HI, SCHEMA, tokenizer_of

pytestmark = pytest.mark.slow

ALL = FAMILIES | {"glm47": GLM}
FUNCTION = {"name": "f", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module", params=ALL)
def served(request, tmp_path_factory):
    """The next token follows from the last, so the text between unrepeated markers becomes one token."""
    family = ALL[request.param]
    tokenizer, reply = tokenizer_of(family), family.thought + family.one
    markers = "|".join(re.escape(token) for token in family.tokens if reply.count(token) == 1)
    words = [word for word in re.split(f"{markers}|(thought)", reply) if word and len(word) > 1]
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in words])
    start = "]" if request.param == "gemma4" else "<think>"  # the prompt's end
    script = tokenizer.encode(start + reply)
    assert len(set(script)) == len(script)
    folder = tmp_path_factory.mktemp(request.param)
    write_scripted_checkpoint(folder, [script], tokenizer, max_position_embeddings=4096)
    with Server(folder, "--num-pages", 8192, "--page-size", 1) as server:
        yield request.param, str(server.http.base_url).rstrip("/")


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served[1]}/v1", api_key="unused", max_retries=0) as client:
        yield client


def check_id(name, call_id):
    assert re.fullmatch(r"functions\.f:0" if name == "kimi_k2" else r"call_\w+", call_id)


def check_cached(name, cached, prompt, output):
    """All but the last tokens of the reply are reused, except where the template drops the reasoning."""
    assert cached >= (prompt - 1 if name in ("deepseek_v3", "deepseek_v31") else prompt + output - 2)


def test_chat(served, client):
    ask = {"model": "any", "tools": TOOLS, "reasoning_effort": "high"}
    with client.chat.completions.stream(
        messages=[HI], stream_options={"include_usage": True}, **ask
    ) as stream:
        first = stream.get_final_completion()
    [choice] = first.choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Hm")
    assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"a": "x"})
    check_id(served[0], call.id)
    messages = [HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
    cached = client.chat.completions.create(
        messages=messages, **ask
    ).usage.prompt_tokens_details.cached_tokens
    check_cached(served[0], cached, first.usage.prompt_tokens, first.usage.completion_tokens)


def test_a_named_call_and_a_schema_after_a_budget(client):
    ask = {"model": "any", "messages": [HI], "reasoning_effort": "high", "max_tokens": 300}
    named = {"type": "function", "function": {"name": "g"}}
    schema = {"properties": {"b": {"enum": ["y"]}, "c": {"const": [1]}}, "required": ["b", "c"]}
    schema |= {"type": "object", "additionalProperties": False}
    tools = [*TOOLS, {"type": "function", "function": {"name": "g", "parameters": schema, "strict": True}}]
    message = client.chat.completions.create(tools=tools, tool_choice=named, **ask).choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    assert (message.reasoning_content, calls) == ("Hm", [("g", {"b": "y", "c": [1]})])
    shape = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    reply = client.chat.completions.create(
        response_format=shape, extra_body={"thinking_token_budget": 0}, **ask
    )
    assert json.loads(reply.choices[0].message.content) == {"b": "y", "c": [1]}


def test_responses(served, client):
    ask = {
        "model": "any",
        "tools": [{"type": "function", **FUNCTION, "strict": False}],
        "reasoning": {"effort": "high"},
    }
    first = client.responses.create(input="Responses", **ask)
    thought, call = first.output
    assert (thought.content[0].text, call.name, json.loads(call.arguments)) == ("Hm", "f", {"a": "x"})
    check_id(served[0], call.call_id)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done"}
    second = client.responses.create(input=[HI | {"content": "Responses"}, *first.output, result], **ask)
    cached = second.usage.input_tokens_details.cached_tokens
    check_cached(served[0], cached, first.usage.input_tokens, first.usage.output_tokens)


def test_anthropic(served):
    name, url = served
    ask = {"model": "any", "max_tokens": 100, "tools": [{"name": "f", "input_schema": SCHEMA}]}
    question = HI | {"content": "Messages"}
    with anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0) as client:
        if name != "gemma4":  # whose script thinks whatever the prompt says
            assert [block.type for block in client.messages.create(messages=[HI], **ask).content] == [
                "tool_use"
            ]
        ask["thinking"] = {"type": "adaptive"}
        first = client.messages.create(messages=[question], **ask)
        thought, call = first.content
        assert (thought.thinking, call.name, call.input) == ("Hm", "f", {"a": "x"})
        check_id(name, call.id)
        result = {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Done"}],
        }
        second = client.messages.create(
            messages=[question, {"role": "assistant", "content": first.content}, result], **ask
        )
    prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    check_cached(name, second.usage.cache_read_input_tokens, prompt, first.usage.output_tokens)
