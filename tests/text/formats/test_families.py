"""Gemma 4's, DeepSeek's, Kimi's and GLM's formats, from the prompt through the grammar to the next prompt."""

import dataclasses
import functools
import json

import msgspec
import pytest

from minisgl.core.tools import Tool
from minisgl.server.protocols.openai.api import ChatBody
from tests.text.formats.families import FAMILIES, GLM, HI, SCHEMA, Model, Q, cached_model, sent_back
from tests.text.parsers.test_parsers import complete, either_way

CALLS = [("f", {"a": "x"}), ("fg", {})]
ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}
ALL = FAMILIES | {"glm47": GLM}
each_family = pytest.mark.parametrize("name", ALL)


@pytest.fixture
def model(tiny_llama):
    return functools.partial(cached_model, tiny_llama)


def values(read):
    reasoning, text, calls = read
    return reasoning, text, [(name, json.loads(arguments)) for name, arguments in calls]


def called(*ids, name="f", arguments='{"a": "x"}'):
    calls = [{"id": id, "function": {"name": name, "arguments": arguments}} for id in ids]
    return {"role": "assistant", "tool_calls": calls}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


@each_family
@pytest.mark.parametrize("markers", [pytest.param("added", marks=pytest.mark.slow), "special"])
def test_the_formats_are_found_and_read(model, name, markers):
    family = ALL[name]
    served = model(family, markers)
    formats = served.encoder.formats
    assert (formats.tool_parser, formats.reasoning_parser) == (name, family.reasoning_parser)
    assert values(served.ask(kwargs=ON).read(f"{family.thought}So.{family.two}")) == ("Hm", "So.", CALLS)
    assert served.ask(kwargs=OFF, choice="none").read(family.two)[2] == []


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "markers", [pytest.param(kind, marks=pytest.mark.slow) for kind in ("text", "added")] + ["special"]
)
def test_calls_and_answers_are_enforced_after_the_reasoning(model, name, markers):
    family = FAMILIES[name]
    ask = functools.partial(model(family, markers, tool_call_parser=name).ask, kwargs=ON)
    one, two, thought = family.one, family.two, family.thought
    wrong = one.replace('x"', 'y"').replace("x<", "y<")
    required = ask(choice="required")
    assert values(required.read(thought + two)) == ("Hm", "", CALLS)
    assert not any(required.allows(thought + text) for text in ("", "Hi", wrong, one + "Hi"))
    for options in ({"parallel": False}, {"only": "f"}):
        assert [ask(choice="required", **options).allows(thought + text) for text in (one, two)] == [1, 0]
    assert not ask(choice="required", only="fg").allows(thought + one)
    assert ask(choice="required", kwargs=OFF).allows(two)

    strict = ask(tools=[Tool("f", "", SCHEMA, strict=True)])
    assert values(strict.read(f"{thought}a < b{one}")) == ("Hm", "a < b", CALLS[:1])
    assert strict.read(f"{thought}a < b") == ("Hm", "a < b", [])
    assert not strict.allows(f"{thought}So{wrong}")

    shaped = ask(params={"json_schema": SCHEMA})
    assert shaped.read(thought + '{"a": "x"}') == ("Hm", '{"a": "x"}', [])
    assert [shaped.allows(thought + text) for text in (one, "Hi")] == [True, False]


@each_family
def test_the_next_prompt_repeats_the_reply(model, name):
    family, messages = ALL[name], [HI]
    # DeepSeek V3's templates keep no reasoning.
    kwargs, thought = (OFF, "") if name in ("deepseek_v3", "deepseek_v31") else (ON, family.thought)
    if name in ("deepseek_v32", "kimi_k2"):
        thought = "\nHm\n</think>"
    turn = model(family).ask(messages, kwargs=kwargs)
    for preface in ("Let me look.", ""):
        reply = thought + preface + family.two.replace('": "', '":"')
        reply = reply.replace(":0<", ":2<").replace(":1<", ":3<") if not preface else reply
        before = turn.prompt + reply
        messages += sent_back(turn.complete(reply))
        turn = model(family).ask(messages, kwargs=kwargs)
        assert turn.prompt.startswith(before)
        assert 0 < turn.prompt.index("of f.", len(before)) < turn.prompt.index("of fg.", len(before))


@pytest.mark.parametrize("name", ["deepseek_v31", "deepseek_v32", "kimi_k2"])
def test_either_switch_reaches_the_template_and_beats_the_default(tiny_llama, name):
    for default in ({"thinking": True}, {"enable_thinking": False}):
        served = Model(tiny_llama, FAMILIES[name], default_chat_template_kwargs=default)
        assert served.ask().prompt.endswith("<think>") == any(default.values())
        for switch in ("thinking", "enable_thinking"):
            assert served.ask(kwargs={switch: True}).prompt.endswith("<think>")
            assert served.ask(kwargs={switch: False}).prompt.endswith("</think>")


def test_gemma_takes_either_switch_and_stops_where_it_waits_for_results(model):
    served = model(FAMILIES["gemma4"])
    assert served.ask(kwargs={"thinking": True}).prompt.startswith("[think]")
    # A protocol's own fields, or its default, give the other name.
    assert served.ask(kwargs=OFF | {"thinking": True}).prompt.startswith("[think]")
    assert served.tokenizer.convert_tokens_to_ids("<|tool_response>") in served.ask().request.stop_ids


@pytest.mark.parametrize("name", ["deepseek_v31", "deepseek_v32"])
def test_results_without_ids_stand_in_the_order_of_their_calls(model, name):
    prompt = model(FAMILIES[name]).ask([HI, called("1", "2"), result("2", "Two"), result("1", "One")]).prompt
    assert prompt.index("One") < prompt.index("Two")


def test_gemma_sees_a_result_whose_call_was_cut_from_the_history(model):
    assert (
        "<tool_response>\nOne\n</tool_response>"
        in model(FAMILIES["gemma4"]).ask([HI, result("1", "One")]).prompt
    )


def test_deepseek_is_shown_tools_in_its_own_syntax_unless_it_is_distilled_or_told(model):
    family = FAMILIES["deepseek_v31"]
    prompt = model(family).ask([HI, called("1", arguments='{"a": "</think>"}'), result("1", "One")]).prompt
    assert f"### f\nDescription: Finds\n\nParameters: {json.dumps(SCHEMA)}\n" in prompt
    assert prompt.endswith(family.one.replace('"x"', r'"<\/think>"') + "</s>[result]One")
    for other in (model(family, "text"), model(family, tool_call_parser="hermes")):
        assert other.encoder.formats.tool_parser == "hermes"
        assert "<tool_call>" in other.ask().prompt


def test_deepseek_v32s_prompt(model):
    reply = called("1", arguments='{"a": "é", "n": [1, null]}') | {"reasoning_content": "Hm"}
    earlier = {"role": "assistant", "content": "Yes", "reasoning_content": "Old"}
    system, later = ({"role": "system", "content": text} for text in ("Be brief.", "Hurry."))
    messages = [system, HI, earlier, HI, later, reply, result("1", "One")]
    assert model(FAMILIES["deepseek_v32"]).ask(messages, tools=[], kwargs=ON).prompt == (
        "<s>Be brief.<｜User｜>Hi<｜Assistant｜></think>Yes</s>"
        "<｜User｜>Hi\n\n<system>\nHurry.\n</system><｜Assistant｜><think>Hm</think>\n\n"
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n'
        '<｜DSML｜parameter name="a" string="true">é</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="n" string="false">[1, null]</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls></s>"
        "\n\n<function_results>\n<result>One</result>\n</function_results>\n\n<think>"
    )


def test_kimis_ids_stay_and_others_are_numbered_in_the_conversation(model):
    messages = [HI, called("functions.f:7", "toolu_1"), result("toolu_1", "B"), result("functions.f:7", "A")]
    messages += [called("toolu_1", "functions.g:0"), result("toolu_1", "C"), result("lost", "D")]
    prompt = model(FAMILIES["kimi_k2"]).ask(messages).prompt
    for number, content in zip((7, 1, 2, 3), "ABCD", strict=True):
        assert f"<|tool_call_begin|>functions.f:{number}<" in prompt
        assert f"functions.f:{number}={content}" in prompt


def test_kimis_ids_are_returned_as_written_but_never_twice():
    family = FAMILIES["kimi_k2"]
    written = ["functions.f:41", "functions.f:41", "f:5", "f"]
    text = family.opening + "".join(family.first.replace("functions.f:0", id) for id in written)
    ids = [call.id for call in complete([text], tool_parser="kimi_k2").tool_calls]
    assert ids == [f"functions.f:{number}" for number in (41, 42, 5, 3)]


def test_a_template_without_tools_as_gemma_3s_still_shows_them(model):
    template = (
        "{% for m in messages %}{{ raise_exception('No') if m.role != loop.cycle('user', 'assistant') }}"
        "<start_of_turn>{{ m.content }}{% endfor %}"
    )
    turn = model(dataclasses.replace(GLM, template=template)).ask([HI, called("1"), result("1", "One")])
    assert all(text in turn.prompt for text in (json.dumps(SCHEMA), '{"a": "x"}', "One"))
    assert turn.read('<tool_call>{"name": "fg"}</tool_call>')[2] == [("fg", "{}")]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (
            "{a:Q1Q,b:[1,-2.5e3,Q,]}Q,{c:[]}],d:true,e:null}",
            {"a": "1", "b": [1, -2500, ",]}", {"c": []}], "d": True, "e": None},
        ),
        ('{a:Q"\\n\n}<tool_call|>Q,b:QQ}', {"a": '"\\n\n}<tool_call|>', "b": ""}),
        ("{ first name : None, Qa:bQ:1, xml:lang:QenQ,}", {"first name": None, "a:b": 1, "xml:lang": "en"}),
        ('{"a": "x", b: word}', {"a": "x", "b": "word"}),
        (
            "{a:{test:unit:QxQ,http://h:80:[1],o:n:None,url:http://h},at:12:30}",
            {"a": {"test:unit": "x", "http://h:80": [1], "o:n": None, "url": "http://h"}, "at": "12:30"},
        ),
        ("{a:Qnever closed}", {"a": "never closed"}),
        ("{a:[1,{b:2", {"a": [1, {"b": 2}]}),
        ("", {}),
    ],
)
def test_gemmas_arguments(written, meant):
    text = f"<|tool_call>call:f{written.replace('Q', Q)}<tool_call|>"
    read = either_way(text, tool_parser="gemma4", tools={"f": {"xml:lang": [], "at": []}})
    assert values(read) == ("", "", [("f", meant)])


@pytest.mark.parametrize(
    ("written", "meant"),
    [(' string="true">1', "1"), (' string="false">1', 1), (' string="true">\n<b>\n', "\n<b>\n"), (">1", "1")],
)
def test_deepseek_v32_says_what_is_a_string(written, meant):
    text = FAMILIES["deepseek_v32"].one.replace(' string="true">x', written)
    assert values(either_way(text, tool_parser="deepseek_v32"))[2] == [("f", {"a": meant})]


@pytest.mark.parametrize(("kind", "is_on"), [("enabled", True), ("disabled", False)])
def test_the_thinking_field_of_these_models_own_apis_is_the_switch(kind, is_on):
    body = msgspec.convert({"messages": [HI], "thinking": {"type": kind}}, ChatBody)
    assert body.chat().template_kwargs["enable_thinking"] is is_on
