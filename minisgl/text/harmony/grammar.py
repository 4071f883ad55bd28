"""Builds the llguidance Lark grammar of a Harmony reply: any reasoning, then an answer or one call."""

from collections.abc import Mapping

from llguidance import LLMatcher

from minisgl.core.messages import Grammar
from minisgl.core.tools import ToolOffer
from minisgl.text.grammars.terms import ANY_TEXT, quoted
from minisgl.text.grammars.writer import arguments_rule
from minisgl.text.harmony.syntax import (
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    NAMESPACE,
    NO_REASONING,
    START,
    open_channel,
    open_message,
)


def reply_grammar(
    ids: Mapping[str, int], prompt: str, answer: tuple[str, str] | None, offer: ToolOffer | None
) -> Grammar:
    """`ids` has the control tokens, `answer` is from `answer_rule`, and `offer` has what may be called.

    It allows one analysis message, so that a model can neither dodge a call nor outlast a thinking budget.
    """
    start, channel, constrain, message, end = (
        f"<[{ids[token]}]>" for token in (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    )
    rules = {
        "thought": f'{channel} "analysis" {message} text_and_next',
        "text_and_next": f'{ANY_TEXT} {end} {start} "assistant"',
        "final": f'{channel} "final" (" "? {constrain} ("json" | "JSON"))? {message} answer',
        "answer": answer[0] if answer else ANY_TEXT,
    }
    ending = "final"
    if offer:
        is_forced = offer.choice == "required"
        is_enforced = is_forced or answer or any(tool.strict for tool in offer.tools)
        tools = offer.callable_tools
        rules["call"] = " | ".join(f"call_{at}" for at in range(len(tools)))
        rules["call_channel"] = f'{channel} ("commentary" | "analysis")'
        rules["to_arguments"] = f'((" " | " "? {constrain}) ("json" | "code"))? {message}'
        for at, tool in enumerate(tools):
            to = quoted(f" to={NAMESPACE}{tool.name}")
            arguments = f"arguments_{at}" if is_enforced else "any_arguments"
            rules[f"call_{at}"] = f"({to} call_channel | call_channel {to}) to_arguments {arguments}"
            rules[arguments] = arguments_rule(tool) if is_enforced else '%json {"type": "object"}'
        # A preamble is content, so it can't stand beside a constrained answer.
        preamble = "" if answer else f'({channel} "commentary" {message} text_and_next)?'
        ending = "call" if is_forced else f"{preamble} (final | call)"

    match open_channel(prompt):
        case "final" if offer and offer.choice == "required":
            whole = "text_and_next call"
        case "final":
            whole = "answer"
        case "analysis":
            whole = f"text_and_next {ending}"
        case _ if prompt.endswith(NO_REASONING):
            whole = ending
        case _:
            opening = "" if open_message(prompt) else f'{start} "assistant"'
            whole = f"{opening} thought? {ending}"
    source = "\n".join(f"{name}: {rule}" for name, rule in ({"start": whole} | rules).items())
    return Grammar(LLMatcher.grammar_from_lark(source), answer[1] if answer else "tools")
