"""Builds the llguidance Lark grammar for a request's structured output and tool calls."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from minisgl.core import RequestError, SamplingParams
from minisgl.core.messages import Grammar
from minisgl.core.tools import Tool, ToolOffer
from minisgl.text.formats import ReasoningFormat, ToolFormat
from minisgl.text.grammars.schema_rewrite import enforceable
from minisgl.text.grammars.schemas import check_schema, check_size, parameter_types

_CONSTRAINTS = ("json_schema", "regex", "choice")

# Enough to indent, and too little for a model to lose itself in.
_WHITESPACE = r"( |\n[ \t]{0,16})"
_ANY_TEXT = "/(?s:.*)/"


def answer_rule(params: SamplingParams, field: str) -> tuple[str, str] | None:
    """Return the Lark rule for a request's JSON schema, regex or choice, or None if it has none.

    The rule is paired with the field to name in errors: `field`, if the client's protocol gave one.
    """
    given = [name for name in _CONSTRAINTS if getattr(params, name) is not None]
    if not given:
        return None
    field = field or given[-1]
    if len(given) > 1:
        raise RequestError(f"give only one of {' and '.join(given)}", field)
    if params.json_schema is not None:
        check_schema(params.json_schema, field)
        return _json(params.json_schema, params.strict_schema, field, field), field
    check_size([params.regex, params.choice], field)
    if params.regex is not None:
        if not isinstance(params.regex, str):
            raise RequestError(f"{field} must give a regular expression as a string", field)
        if (len(params.regex) - len(params.regex.rstrip("\\"))) % 2:  # llguidance would drop it
            raise RequestError(f"{field} has a regular expression that ends in a lone backslash", field)
        return f"/{regex_to_lark(params.regex or '()', '')}/", field
    choice = params.choice
    if not isinstance(choice, list | tuple) or not choice or not all(isinstance(one, str) for one in choice):
        raise RequestError(f"{field} must give a list of one or more strings", field)
    return "CHOICE\nCHOICE: " + " | ".join(map(_quoted, choice)), field


class GrammarWriter:
    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self.control_ids = control_ids  # the tokens that no text in a grammar matches

    def write(
        self,
        answer: tuple[str, str] | None,
        calls: tuple[ToolOffer, ToolFormat] | None,
        reasoning: tuple[ReasoningFormat, bool] | None,
    ) -> Grammar:
        """Build the grammar: any reasoning, then the constrained answer or tool calls.

        `answer` is from `answer_rule`. The flag in `reasoning` says that the prompt has already opened it.
        """
        rules, endings = [], []
        if answer:
            endings.append("answer")
            rules.append(f"answer: {answer[0]}")
        if calls:
            offer, form = calls
            rules += self._calls(offer, form)
            if answer or offer.choice == "required":
                endings.append(f"{self._marker(form.open)} calls")
            else:  # the model may say anything, but its calls must fit
                endings += [_ANY_TEXT, "preface calls"]
                rules.append(self._text_up_to("preface", form.open))
        start = f"({' | '.join(endings)})"
        if reasoning:
            markers, is_open = reasoning
            thought = r"thought /\n{1,2}/?"
            start = f"{thought} {start}" if is_open else f"({self._marker(markers.open)} {thought})? {start}"
            rules.append(self._text_up_to("thought", markers.close))
        source = "\n".join([f"start: {start}", *rules])
        return Grammar(LLMatcher.grammar_from_lark(source), answer[1] if answer else "tools")

    def _calls(self, offer: ToolOffer, form: ToolFormat) -> list[str]:
        """Return the Lark rules for `calls`, which starts after the first opening marker."""
        tools = [tool for tool in offer.tools if offer.only in (None, tool.name)]
        opening = self._marker(form.open)
        heads = [_quoted(f'{{"name": "{tool.name}", "{form.arguments_key}": ') for tool in tools]
        before, tail, between, after = "", '"}"', '"; "', ""
        if form.arguments_marker in self.control_ids:
            call_id = f"({self._marker(form.id_marker)} /[A-Za-z0-9]{{9}}/)?"
            heads = [
                f"{_quoted(tool.name)} {call_id} {self._marker(form.arguments_marker)}" for tool in tools
            ]
            tail, between = "", opening
        elif form.arguments_marker:
            before, between, after = '" "? "["', '", "', '"]"'
        elif form.open:
            before, after = r'"\n"', rf'"\n" {self._marker(form.close)}'
            between = rf'{after} "\n" {opening} {before}'
        more = f"({between} call)*" if offer.parallel and offer.only is None else ""
        return [
            f"calls: {before} call {more} {after}",
            "call: " + " | ".join(f"{head} arguments_{at} {tail}" for at, head in enumerate(heads)),
            *(f"arguments_{at}: {arguments_rule(tool)}" for at, tool in enumerate(tools)),
        ]

    def _text_up_to(self, rule: str, marker: str) -> str:
        # As text, the marker would be just more text, unless the rule ends at its first match.
        return f"{rule}{'' if marker in self.control_ids else '[lazy]'}: {_ANY_TEXT} {self._marker(marker)}"

    def _marker(self, marker: str) -> str:
        if marker in self.control_ids:
            return f"<[{self.control_ids[marker]}]>"
        return marker and _quoted(marker)


def arguments_rule(tool: Tool) -> str:
    """Return the rule for a tool's arguments. Undeclared ones are forbidden unless its schema allows them."""
    schema = {key: value for key, value in tool.parameters.items() if value is not None}
    own, required = schema.get("properties"), schema.get("required")
    if isinstance(own, dict) and "additionalProperties" not in schema:
        named = own | {name: True for name in parameter_types(tool) if name not in own}  # in `allOf`, say
        # People require what they forgot to describe.
        if not isinstance(required, list) or all(
            isinstance(name, str) and name in named for name in required
        ):
            schema |= {"properties": named, "additionalProperties": False}
    schema = (schema or {"additionalProperties": False}) | {"type": "object"}
    return _json(schema, tool.strict, "tools", f"tools: the schema of {tool.name!r}")


def _json(schema: dict[str, Any], strict: bool, field: str, subject: str) -> str:
    # Lenient, llguidance reads a `oneOf` as `anyOf` if it can't prove that the branches exclude each other.
    options = {"whitespace_pattern": _WHITESPACE, "lenient": not strict}
    schema = enforceable(schema, strict, field, subject) | {"x-guidance": options}
    return "%json " + json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
