"""Builds the llguidance Lark grammar for a request's structured output and tool calls."""

from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from minisgl.core import RequestError, SamplingParams
from minisgl.core.messages import Grammar
from minisgl.core.tools import Tool, ToolOffer
from minisgl.text.formats import Frame, ReasoningFormat, Tags, ToolFormat
from minisgl.text.grammars.raw_arguments import GemmaRules, TypedTagRules
from minisgl.text.grammars.schema_cases import SchemaCases
from minisgl.text.grammars.schema_rewrite import enforceable
from minisgl.text.grammars.schemas import check_schema, check_size, parameter_types
from minisgl.text.grammars.terms import ANY_TEXT, Markers, json_term, quoted

_CONSTRAINTS = ("json_schema", "regex", "choice")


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
        schema = enforceable(params.json_schema, params.strict_schema, field, field)
        return json_term(schema, params.strict_schema), field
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
    return "CHOICE\nCHOICE: " + " | ".join(map(quoted, choice)), field


class GrammarWriter:
    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self.markers = Markers(control_ids)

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
                lead = r"/\n{1,2}/? " if form.tags and form.tags.typed else ""  # as its template has it
                endings.append(f"{lead}{self.markers.term(form.open)} calls")
            else:  # the model may say anything, but its calls must fit
                endings += [ANY_TEXT, "preface calls"]
                rules.append(self.markers.text_up_to("preface", form.open))
        start = f"({' | '.join(endings)})"
        if reasoning:
            markers, is_open = reasoning
            thought = r"thought /\n{1,2}/?"
            start = (
                f"{thought} {start}" if is_open else f"({self.markers.term(markers.open)} {thought})? {start}"
            )
            rules.append(self.markers.text_up_to("thought", markers.close))
        source = "\n".join([f"start: {start}", *rules])
        return Grammar(LLMatcher.grammar_from_lark(source), answer[1] if answer else "tools")

    def _calls(self, offer: ToolOffer, form: ToolFormat) -> list[str]:
        """Return the Lark rules for `calls`, which starts after the first opening marker."""
        tools = offer.callable_tools
        is_parallel = offer.parallel and offer.only is None
        if form.frame:
            return self._framed_calls(tools, form, form.frame, is_parallel)
        if form.tags and form.has_own_grammar:
            return self._tagged_calls(tools, form, form.tags, is_parallel)
        opening = self.markers.term(form.open)
        heads = [quoted(f'{{"name": "{tool.name}", "{form.arguments_key}": ') for tool in tools]
        before, tail, between, after = "", '"}"', '"; "', ""
        if form.arguments_marker in self.markers.control_ids:
            call_id = f"({self.markers.term(form.id_marker)} /[A-Za-z0-9]{{9}}/)?"
            heads = [
                f"{quoted(tool.name)} {call_id} {self.markers.term(form.arguments_marker)}" for tool in tools
            ]
            tail, between = "", opening
        elif form.arguments_marker:
            before, between, after = '" "? "["', '", "', '"]"'
        elif form.open:
            before, after = r'"\n"', rf'"\n" {self.markers.term(form.close)}'
            between = rf'{after} "\n" {opening} {before}'
        more = f"({between} call)*" if is_parallel else ""
        return [
            f"calls: {before} call {more} {after}",
            "call: " + " | ".join(f"{head} arguments_{at} {tail}" for at, head in enumerate(heads)),
            *(f"arguments_{at}: {arguments_rule(tool)}" for at, tool in enumerate(tools)),
        ]

    def _framed_calls(
        self, tools: list[Tool], form: ToolFormat, frame: Frame, is_parallel: bool
    ) -> list[str]:
        term = self.markers.term
        between = term(form.close, form.open) if frame.separator is None else term(frame.separator)
        number = "/:[0-9]{1,6}/" if frame.id_prefix else ""
        calls = (
            f"{quoted(frame.id_prefix + tool.name)} {number} {term(*frame.before_arguments)} arguments_{at}"
            for at, tool in enumerate(tools)
        )
        rules = [
            f"calls: call {f'({between} call)*' if is_parallel else ''} {term(form.close)}",
            f"call: {term(*frame.before_name)} ({' | '.join(calls)}) {term(*frame.after_arguments)}",
        ]
        for at, tool in enumerate(tools):
            if frame.quote:
                rules += GemmaRules(_cases(tool), self.markers, f"arguments_{at}", frame.quote).write()
            else:
                rules.append(f"arguments_{at}: {arguments_rule(tool)}")
        return rules

    def _tagged_calls(self, tools: list[Tool], form: ToolFormat, tags: Tags, is_parallel: bool) -> list[str]:
        term = self.markers.term
        calls = (rf'{quoted(tool.name + tags.name[1])} "\n" arguments_{at}' for at, tool in enumerate(tools))
        rules = [
            rf'calls: "\n" (call "\n"){"+" if is_parallel else ""} {term(form.close)}',
            rf'call: {term(tags.name[0])} ({" | ".join(calls)}) "\n"? {term(tags.end)}',
        ]
        for at, tool in enumerate(tools):
            rules += TypedTagRules(_cases(tool), self.markers, f"arguments_{at}", tags).write()
        return rules


def arguments_rule(tool: Tool) -> str:
    """Return the rule for a tool's arguments as JSON."""
    return json_term(_arguments_schema(tool), tool.strict)


def _cases(tool: Tool) -> SchemaCases:
    return SchemaCases(_arguments_schema(tool), tool.strict, _subject(tool))


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    """Return the schema to enforce. Undeclared arguments are forbidden unless the tool's own allows them."""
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
    return enforceable(schema, tool.strict, "tools", _subject(tool))


def _subject(tool: Tool) -> str:
    return f"tools: the schema of {tool.name!r}"
