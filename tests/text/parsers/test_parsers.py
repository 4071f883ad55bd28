"""A model's text in; reasoning, content and calls out."""

import itertools
import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minisgl.config import REASONING_PARSERS, TOOL_CALL_PARSERS
from minisgl.core.completion import Completion
from minisgl.core.messages import TextOutput
from minisgl.core.parser_settings import ParserSettings
from minisgl.core.tools import Tool
from minisgl.text.formats import REASONING_FORMATS, TOOL_FORMATS
from minisgl.text.grammars.schemas import parameter_types
from minisgl.text.parsers.reply_parser import ReplyParser
from tests.text.formats.families import FAMILIES

TOOLS = {"f": {"a": ["string"]}, "fg": {}}
HERMES = '<tool_call>\n{"name": "f", "arguments": {"a": "x"}}\n</tool_call>'
# Each calls f with a = "x", and then fg with nothing.
EXAMPLES = [
    ("hermes", HERMES + '\n<tool_call>{"name":"fg","arguments":{ }}</tool_call>'),
    ("qwen", '<tool_call>{"arguments": {"a": "x"}, "name": "f"}</tool_call><tool_call>{"name": "fg"}'),
    ("qwen25", r'<tool_call>{"name": "f", "arguments": "{\"a\": \"x\"}"} {"name": "fg"}</tool_call>'),
    (
        "qwen3_coder",
        "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=fg>\n</function>\n</tool_call>",
    ),
    (
        "minimax-m2",
        '<minimax:tool_call>\n<invoke name="f">\n<parameter name="a">x</parameter>\n</invoke>\n'
        '<invoke name="fg">\n</invoke>\n</minimax:tool_call>',
    ),
    (
        "glm45",
        "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>x</arg_value>\n</tool_call>\n<tool_call>fg\n</tool_call>",
    ),
    (
        "glm47",
        "<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value></tool_call><tool_call>fg</tool_call>",
    ),
    ("mistral", '[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{"a": "x"}[TOOL_CALLS]fg[ARGS]{}'),
    ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": "x"}}, {"name": "fg", "arguments": {}}]'),
    ("llama3_json", '{"name": "f", "parameters": {"a": "x"}}; {"name": "fg", "parameters": {}}'),
    ("llama3", '{"type": "function", "name": "f", "parameters": {"a": "x"}};{"name":"fg","parameters":{}}'),
    *((name, family.two.replace("a:", "a: ").strip()) for name, family in FAMILIES.items()),
]
CALLS = [("f", '{"a": "x"}'), ("fg", "{}")]
each_example = pytest.mark.parametrize(("parser", "text"), EXAMPLES, ids=[name for name, _ in EXAMPLES])


def complete(pieces, finish="stop", **options):
    parser, completion = ReplyParser(ParserSettings(**{"tools": TOOLS} | options)), Completion()
    for count, piece in enumerate(pieces, 1):
        output = TextOutput(0, piece, [], finish if count == len(pieces) else None, 0)
        parser.part(output)
        completion.add(output)
    return completion


def read(pieces, **options):
    said = complete(pieces, **options)
    return said.reasoning, said.text, [(call.name, call.arguments) for call in said.tool_calls]


def either_way(text, **options):
    whole = read([text], **options)
    assert read([*text, ""], **options) == whole
    return whole


def test_the_flags_name_every_format_and_each_has_an_example():
    assert set(TOOL_CALL_PARSERS) == set(TOOL_FORMATS) == {name for name, _ in EXAMPLES}
    assert set(REASONING_PARSERS) == set(REASONING_FORMATS)


@each_example
def test_calls_split_or_cut_off_at_every_position(parser, text):
    for at in range(len(text) + 1):
        assert read([text[:at], text[at:]], tool_parser=parser) == ("", "", CALLS)
        _, content, calls = either_way(text[:at], tool_parser=parser)
        assert calls or content == text[:at]


def check_any_split(fragments, **options):
    @settings(max_examples=40, derandomize=True, database=None, deadline=None)
    @given(st.lists(st.sampled_from([*fragments, *' \n"\\{}[<é']), max_size=12), st.sets(st.integers(0, 300)))
    def check(parts, places):
        text = "".join(parts)
        pieces = [text[start:end] for start, end in itertools.pairwise([0, *sorted(places), None])]
        assert read(pieces, **options) == either_way(text, **options)

    check()


@each_example
def test_any_split_of_any_text_gives_the_same_calls(parser, text):
    starts = [text[:at] for at in range(5, len(text), 11)]
    check_any_split([text, *starts, *TOOL_FORMATS[parser].markers, text[-20:]], tool_parser=parser)


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("parser", [name for name, form in REASONING_FORMATS.items() if form.separates])
def test_any_split_gives_the_same_reasoning(parser, is_open):
    form = REASONING_FORMATS[parser]
    options = {"reasoning_parser": parser, "in_reasoning": is_open, "tool_parser": "hermes"}
    text = f"{'' if is_open else form.open}\nHm {HERMES}\n{form.close}\n\nSo:\n{HERMES}\n"
    thought = f"Hm {HERMES}" if form.trims else f"\nHm {HERMES}\n"
    assert either_way(text, **options) == (thought, "So:", CALLS[:1])
    check_any_split([form.open, form.close, form.close[:4], HERMES, "a"], **options)


def test_a_reply_that_opens_no_reasoning_is_left_as_it_is():
    for text in (" \nSay <think>a</think> ", "<thin"):
        assert either_way(text, reasoning_parser="qwen3") == ("", text, [])


@each_example
def test_a_call_to_an_unknown_tool_stays_content(parser, text):
    assert either_way(text, tool_parser=parser, tools={"h": {}}) == ("", text, [])


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", "Write <tool_call> and then </tool_call>. "),
        ("hermes", '<tool_call>{name: "f"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {a: 1}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("glm47", "<tool_call>f is a tool"),
        ("llama3", '{"name": "f"}'),
        ("llama3", '{"name": "f", "age": 3}'),
    ],
)
def test_text_that_only_looks_like_a_call_stays_content(parser, text):
    assert either_way(text, tool_parser=parser) == ("", text, [])


@pytest.mark.parametrize(
    "form", ['{"name": "f", "arguments": %s}', '{"arguments": %s, "name": "f"}'], ids=["streamed", "held"]
)
def test_raw_line_breaks_in_a_string_are_escaped(form):
    text = "<tool_call>" + form % '{\n"a": "if x:\n\tls \\\n-l\\n"}' + "</tool_call>"
    _, content, [(_, arguments)] = either_way(text, tool_parser="hermes")
    assert (content, json.loads(arguments)) == ("", {"a": "if x:\n\tls \\\n-l\n"})
    assert either_way(text, tool_parser="hermes", tools={"h": {}}) == ("", text, [])


def test_brackets_and_markers_in_a_string_do_not_end_the_arguments():
    arguments = json.dumps({"a": '}"</tool_call>\\', "b": [{"c": []}]})
    text = f'One <tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call> two'
    assert either_way(text, tool_parser="hermes") == ("", "One  two", [("f", arguments)])


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, ' a\n"b" <c>\n', ' a\n"b" <c>\n'),
        ({"$ref": "#/$defs/code"}, "123", "123"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "123", "123"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "integer"}, "123", 123),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["a", 1]', ["a", 1]),
        ({"$ref": "#/properties/a"}, "1.5", 1.5),
    ],
)
def test_the_schema_decides_the_type_of_a_raw_value(schema, raw, value):
    tool = Tool("f", "", {"properties": {"a": schema}, "$defs": {"code": {"enum": ["123"]}}})
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{raw}\n</parameter>\n</function>\n</tool_call>"
    _, _, [(_, arguments)] = either_way(text, tool_parser="qwen3_coder", tools={"f": parameter_types(tool)})
    assert json.loads(arguments) == {"a": value}


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "so far'),
        ("glm47", "<tool_call>f<arg_key>a</arg_key><arg_value>so far"),
    ],
)
def test_arguments_stream_before_the_call_ends(parser, text):
    ReplyParser(ParserSettings(tool_parser=parser, tools=TOOLS)).part(
        output := TextOutput(0, text, [], None, 0)
    )
    assert [(call.name, call.arguments) for call in output.tool_calls] == [("f", '{"a": "so far')]


def test_mistral_keeps_its_ids_and_gets_short_ones():
    first, second = complete([EXAMPLES[7][1]], tool_parser="mistral").tool_calls
    assert (first.id, len(second.id), second.id.isalnum()) == ("abc123XYZ", 9, True)


def test_without_parallel_calls_only_the_first_counts():
    assert either_way(EXAMPLES[0][1], tool_parser="hermes", parallel=False) == ("", "", CALLS[:1])


@pytest.mark.parametrize("start", ["", "<tool_call>", '<tool_call>{"arguments": {"a": "'])
def test_text_that_is_held_back_takes_linear_time(start):
    def seconds(count):
        began = time.process_time()
        read([start, *[" " * 50] * count], tool_parser="hermes")
        return time.process_time() - began

    assert seconds(8000) < 30 * seconds(1000) + 0.05
