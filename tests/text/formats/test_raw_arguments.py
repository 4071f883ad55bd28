"""The grammars of Gemma 4's and DeepSeek V3.2's arguments agree with a JSON Schema validator."""

import json

import jsonschema
import pytest

from minisgl.core import RequestError
from minisgl.core.tools import Tool
from tests.text.formats.families import FAMILIES, Q, cached_model

TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}
CAT, DOG = ({"type": "object", "properties": {"is": {"const": kind}}, "required": ["is"]} for kind in "cd")
# Each schema has values that fit it and values that don't.
CASES = [
    ({"type": ["string", "null"]}, ["", 'a"\n\\猫<|</', None, 1]),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["a", "猫猫", "abc", "abcd"]),
    ({"type": "string", "pattern": r"^a/\d+$|z"}, ["a/12", "xzx", "a/1b", "ba/1"]),
    ({"type": "string", "format": "date"}, ["2024-02-29", "2024-04-31", "today"]),
    ({"type": "integer", "minimum": -1, "exclusiveMaximum": 12}, [-2, -1, 1, 11, 12, 1.5, "1"]),
    ({"type": "number", "allOf": [{"maximum": 2}, {"minimum": 1}]}, [0.5, 1.5, 2, 3]),
    (
        {"enum": ["a", "ab", 1, True, None, [1, "b"], {"k": "v"}]},
        ["ab", "b", 1, 2, True, False, [1, "b"], {"k": "v"}],
    ),
    (
        {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
        [[True] * n for n in range(5)],
    ),
    (
        {"prefixItems": [{"type": "string"}, {"const": 1}], "items": False},
        [[], ["a"], ["a", 1], ["a", 1, 1], [1]],
    ),
    ({"type": "object", "additionalProperties": {"type": "integer"}}, [{}, {"a b": 1, "c": 2}, {"a": "x"}]),
    (
        {
            "properties": {"a": {}, "b:c": {"type": "null"}, "d": {}},
            "required": ["b:c"],
            "additionalProperties": False,
        },
        [{"b:c": None}, {"a": [{"k": 1}], "b:c": None, "d": "x"}, {"a": 1}, {"b:c": None, "e": 1}],
    ),
    ({"$ref": "#/$defs/tree"}, [{"kids": [{"kids": []}, {}]}, {"kids": [{"kids": 1}]}]),
    ({"oneOf": [CAT, DOG, {"type": "string"}]}, [{"is": "c"}, {"is": "d"}, "e", {"is": "e"}, {}]),
]


def in_gemma(value):
    if isinstance(value, dict):
        pairs = (f"{in_gemma(key) if ':' in key else key}:{in_gemma(one)}" for key, one in value.items())
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(in_gemma, value))}]"
    return Q + value + Q if isinstance(value, str) else json.dumps(value)


def written(name, arguments):
    if name == "gemma4":
        return f"<|tool_call>call:f{in_gemma(arguments)}<tool_call|>"
    lines = "\n".join(
        f'<｜DSML｜parameter name="{key}" string="{json.dumps(isinstance(one, str))}">'
        f"{one if isinstance(one, str) else json.dumps(one)}</｜DSML｜parameter>"
        for key, one in arguments.items()
    )
    family = FAMILIES[name]
    return f'{family.opening}<｜DSML｜invoke name="f">\n{lines}\n</｜DSML｜invoke>\n{family.closing}'


@pytest.fixture(params=["gemma4", "deepseek_v32"])
def name(request):
    return request.param


@pytest.fixture
def forced(tiny_llama, name):
    def ask(schema, strict=True, markers="special"):
        model = cached_model(tiny_llama, FAMILIES[name], markers)
        return model.ask(tools=[Tool("f", "", schema, strict)], choice="required")

    return ask


@pytest.mark.parametrize("markers", [pytest.param("added", marks=pytest.mark.slow), "special"])
def test_exactly_the_valid_arguments_are_allowed_and_read_back(forced, name, markers):
    for inner, values in CASES:
        schema = {"properties": {"a": inner, "z": {"const": 0}}, "required": ["a"], "$defs": {"tree": TREE}}
        turn = forced(schema, markers=markers)
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        for arguments in ({"a": value} | rest for value in values for rest in ({}, {"z": 0})):
            text = written(name, arguments)
            assert turn.allows(text) == validator.is_valid(arguments), (inner, arguments)
            if validator.is_valid(arguments):
                assert [json.loads(one) for _, one in turn.read(text)[2]] == [arguments]


def test_parameters_are_required_or_undeclared_as_the_schema_says(forced, name):
    schema = {"properties": {"a": {"type": "integer"}, "b": {}}, "required": ["b"]}
    tries = [{"b": 1}, {"a": 1, "b": 1}, {"a": 1}, {}, {"b": 1, "c": "x"}, {"b": 1, "a": "x"}]
    for extra in (False, True):
        turn = forced(schema | {"additionalProperties": extra})
        assert [turn.allows(written(name, one)) for one in tries] == [True, True, False, False, extra, False]


@pytest.mark.parametrize(
    ("extra", "word"),
    [
        ({"const": {"a": 1}}, "constant"),
        ({"patternProperties": {"^x": {}}}, "patternProperties"),
        ({"properties": {"a": {"format": "ipv6"}}}, "ipv6"),
        ({"properties": {"a": {"pattern": "(^a|b)c"}}}, "pattern"),
        ({"properties": {"a": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}}, "oneOf"),
    ],
)
def test_what_cannot_be_enforced_is_refused_if_strict_and_else_relaxed(forced, name, extra, word):
    schema = {"properties": {"a": {}}} | extra
    with pytest.raises(RequestError, match=f"'f' is strict, but .*{word}"):
        forced(schema)
    assert forced(schema, strict=False).allows(written(name, {"a": 1}))


def test_a_schema_that_nothing_fits_or_that_explodes_is_refused(forced):
    with pytest.raises(RequestError, match="no arguments at all"):
        forced({"properties": {"a": False}, "required": ["a"]})
    unions = [{"anyOf": [{"minimum": at}, {"maximum": at}]} for at in range(40)]
    with pytest.raises(RequestError, match="too many combinations"):
        forced({"properties": {"a": {"allOf": unions}}})
