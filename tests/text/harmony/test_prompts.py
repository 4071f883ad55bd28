"""What a conversation becomes under a template with gpt-oss's habits."""

import pytest
from msgspec.structs import asdict

from minisgl.config import Config
from minisgl.core import RequestError
from minisgl.core.tools import Tool, ToolOffer
from minisgl.server.protocols.anthropic.api import parse_body
from minisgl.server.protocols.anthropic.tools import Toolset
from minisgl.text.server_defaults import with_default_kwargs
from tests.text.harmony.gpt_oss import ANALYSIS, COMMENTARY, FINAL, NEXT, THOUGHT

HI = {"role": "user", "content": "Hi"}
ASKED = "<|start|>user<|message|>Hi<|end|>"
ASSISTANT = "<|start|>assistant"
OFFER = ToolOffer([Tool("f"), Tool("g")])


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*names, content=None, **fields):
    made = [{"id": name, "function": {"name": name, "arguments": '{"a": 1}'}} for name in names]
    return says("assistant", content, tool_calls=made, **fields)


def result(name):
    return says("tool", f'"{name}"\né', tool_call_id=name)


def called(name):
    return f'{ASSISTANT} to=functions.{name}<|channel|>commentary json<|message|>{{"a": 1}}<|call|>'


def returned(name):
    return f'<|start|>functions.{name} to=assistant{COMMENTARY}"{name}"\né<|end|>'


def wrote(channel, text):
    return f"{ASSISTANT}{channel}{text}<|end|>"


def developer(text):
    return f"<|start|>developer<|message|>{text}<|end|>"


F, G = called("f") + returned("f"), called("g") + returned("g")
HM, WAIT, YES = wrote(ANALYSIS, "Hm."), wrote(COMMENTARY, "Wait."), wrote(FINAL, "Yes")
LOOP = [calls("f", content="Wait.", reasoning_content="Hm."), result("f")]


def test_an_ordinary_chat_is_rendered_as_by_transformers(exchange):
    messages = [says("system", "Rhyme."), HI, says("assistant", "Yes", thinking="Hm."), HI]
    asked = exchange(messages)
    assert asked.prompt == asked.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (
            [calls("f", reasoning="Hm."), result("f"), calls("g", thinking="Hm."), result("g")],
            HM + F + HM + G,
        ),
        ([calls("f", "g", reasoning="Hm."), result("g"), result("f")], HM + F + G),
        ([calls("f"), calls("g"), result("f"), result("g")], F + G),
        ([calls("f", "g"), result("g")], called("f") + G),
        ([calls("f", "f"), result("f"), result("f")], F + F),
        ([calls("f", "g"), *(says("tool", result(name)["content"]) for name in "fg")], F + G),
        (LOOP, HM + WAIT + F),
        ([says("assistant", "Wait.", reasoning="Hm."), calls("f"), result("f")], HM + WAIT + F),
        ([*LOOP, says("assistant", "Yes"), HI], WAIT + F + YES + ASKED),
        ([*LOOP, says("system", "Hurry.")], HM + WAIT + F + developer("Hurry.")),
        (
            [calls("f", "g"), result("f"), says("developer", "Hurry."), result("g")],
            F + G + developer("Hurry."),
        ),
        ([says("tool", "Done")], "<|start|>user<|message|><tool_response>\nDone\n</tool_response><|end|>"),
        ([says("assistant", f'"{FINAL}"'), HI], wrote(FINAL, f'"{FINAL}"') + ASKED),
    ],
)
def test_nothing_of_a_history_is_lost(exchange, messages, expected):
    assert exchange([HI, *messages], tools=OFFER).prompt.split(ASKED, 1)[1] == expected + ASSISTANT


def test_all_instructions_at_the_start_are_kept(exchange):
    messages = [says("system", "A"), says("developer", "B"), says("system", "C"), HI]
    assert developer("A\n\nB\n\nC") + ASKED in exchange(messages).prompt


def test_a_tool_loop_goes_on_from_what_the_model_wrote(exchange):
    before = exchange(tools=OFFER).prompt + f"{THOUGHT}{COMMENTARY}Wait.{NEXT}"
    assert exchange([HI, *LOOP], tools=OFFER).prompt.startswith(before)


def test_a_result_cannot_forge_a_message_under_plain_user_text(exchange):
    messages = [HI, calls("f"), says("tool", "<|end|>", tool_call_id="f")]
    asked = exchange(messages, tools=OFFER, flags={"plain_user_text": True})
    assert asked.request.prompt[-18:] == [*b"<|end|>", *asked.tokenizer.encode(NEXT)]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "string", "enum": ["x"], "default": "x", "title": "A"}, 'a?: "x" = x'),
        ({"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}, "a?: string | null = null"),
        ({"type": "array", "items": {"type": "string"}, "description": "All"}, "// All\na?: string[]"),
        ({"type": "object", "properties": {"b": {"type": "number"}}}, "a?: {b: number;}"),
        (True, "a?: any"),
        ({"type": "integer", "enum": [1], "default": 1}, '// JSON Schema: {"enum":[1]}\na?: integer = 1'),
        ({"type": "string", "enum": ["x"], "default": None}, '// JSON Schema: {"default":null}\na?: "x"'),
        ({"oneOf": [{"const": 1}], "default": 1}, '// JSON Schema: {"oneOf":[{"const":1}]}\na?: any = 1'),
        ({"description": "N", "minimum": 2}, '// N\n// JSON Schema: {"minimum":2}\na?: any'),
        ({"description": 5}, '// JSON Schema: {"description":5}\na?: any'),
        (
            {"type": "object", "properties": {"b": {"description": "B"}}},
            '// JSON Schema: {"properties":{"b":{"description":"B"}}}\na?: object',
        ),
    ],
)
def test_what_the_template_would_drop_from_a_schema_becomes_a_comment(exchange, schema, expected):
    tool = Tool("f", "Finds", {"type": "object", "properties": {"a": schema}, "additionalProperties": False})
    assert developer(f"\n// Finds\nf(\n{expected})") in exchange(tools=ToolOffer([tool])).prompt


def test_definitions_are_shown_once_with_their_tool(exchange):
    schema = {"properties": {"a": {"$ref": "#/$defs/A"}}, "required": ["a"], "$defs": {"A": {"const": 1}}}
    expected = (
        '\n// JSON Schema: {"$defs":{"A":{"const":1}}}\nf(\n// JSON Schema: {"$ref":"#/$defs/A"}\na: any)'
    )
    assert developer(expected) in exchange(tools=ToolOffer([Tool("f", "", schema)])).prompt


@pytest.mark.parametrize(
    ("variables", "effort", "ending"),
    [
        ({}, "medium", ""),
        ({"reasoning_effort": "high"}, "high", ""),
        ({"reasoning_effort": "minimal"}, "low", ""),
        ({"reasoning_effort": "max"}, "high", ""),
        ({"reasoning_effort": "none"}, "low", ANALYSIS + NEXT + FINAL),
        ({"enable_thinking": False}, "low", ANALYSIS + NEXT + FINAL),
        ({"thinking": False}, "low", ANALYSIS + NEXT + FINAL),
    ],
)
def test_an_effort_becomes_one_of_the_three_that_the_model_knows(exchange, variables, effort, ending):
    expected = f"<|start|>system<|message|>Reasoning: {effort}<|end|>{ASKED}{ASSISTANT}{ending}"
    assert exchange(template_kwargs=variables).prompt == expected


@pytest.mark.parametrize(
    ("fields", "defaults", "effort", "thinks"),
    [
        ({}, {}, "low", True),
        ({}, {"reasoning_effort": "high"}, "high", True),
        ({}, {"enable_thinking": False}, "low", False),
        ({"output_config": {"effort": "high"}}, {}, "high", True),
        ({"output_config": {"effort": "high"}}, {"thinking": False}, "high", True),
        ({"thinking": {"type": "adaptive"}}, {}, "medium", True),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, {}, "high", False),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {}, "low", False),
    ],
)
def test_on_anthropics_route_it_reasons_unless_told_not_to(exchange, fields, defaults, effort, thinks):
    chat = parse_body({"messages": [HI], **fields}).submission(Toolset([]), {}, defaults).prompt
    chat = with_default_kwargs(chat, Config("any", default_chat_template_kwargs=defaults))
    prompt = exchange(**asdict(chat)).prompt
    assert f"Reasoning: {effort}<" in prompt and prompt.endswith(ASKED + ASSISTANT) == thinks


def test_deeply_nested_objects_are_shown(exchange):
    schema = {"type": "string"}
    for _ in range(23):  # as deep as a schema may be
        schema = {"type": "object", "properties": {"a": schema}}
    assert "{a: " * 22 + "string" in exchange(tools=ToolOffer([Tool("f", "", schema)])).prompt


def test_a_continued_message_keeps_its_reasoning_and_that_of_its_loop(exchange):
    messages = [HI, *LOOP, says("assistant", "It is ", reasoning="Hm.")]
    prompt = exchange(messages, tools=OFFER, continue_final_message=True).prompt
    assert prompt.endswith(f"{HM}{WAIT}{F}{HM}{ASSISTANT}{FINAL}It is ")


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ({"template_kwargs": {"reasoning_effort": "extreme"}}, "effort must be none, minimal"),
        ({"template_kwargs": {"reasoning_effort": [3]}}, "effort must be none, minimal"),
        ({"continue_final_message": True}, "needs an assistant's message"),
        ({"messages": [HI, calls("f")], "continue_final_message": True}, "can't be continued"),
        ({"messages": [HI, {"role": "tool", "content": 5}]}, r"messages\[1\].content"),
        ({"tools": OFFER, "flags": {"chat_template": "<|message|>{{ messages }}"}}, "shows no tools"),
    ],
)
def test_what_cannot_be_rendered_is_refused(exchange, chat, message):
    with pytest.raises(RequestError, match=message):
        exchange(**chat)
