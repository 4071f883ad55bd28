"""Recognises a model that speaks Harmony, and gives each request its parser settings, grammar and budget."""

from typing import Self

from transformers import PreTrainedTokenizerBase

from minisgl.config import HARMONY_PARSER, Config
from minisgl.core import StartupError
from minisgl.core.messages import Chat, Grammar, Submission, ThinkingBudget
from minisgl.core.parser_settings import ParserSettings
from minisgl.text.grammars.writer import GrammarWriter, answer_rule
from minisgl.text.harmony import prompt as harmony_prompt
from minisgl.text.harmony.grammar import reply_grammar
from minisgl.text.harmony.syntax import (
    ANALYSIS,
    ASSISTANT,
    CALL,
    CONTROL_TOKENS,
    END,
    MESSAGE,
    NO_REASONING,
    RETURN,
    START,
    open_channel,
    open_message,
)
from minisgl.text.templates.chat_template import ChatTemplate


class HarmonyFormats:
    """Takes the place of `ModelFormats` for such a model."""

    def __init__(self, template: ChatTemplate, ids: dict[str, int], config: Config) -> None:
        self.template, self.ids = template, ids
        self.reasoning_parser = "" if config.reasoning_parser == "none" else HARMONY_PARSER
        self.parses_calls = config.tool_call_parser != "none"

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, template: object, config: Config) -> Self | None:
        """None unless a flag names Harmony, or the tokenizer has its tokens and no other template."""
        flags = {"--tool-call-parser": config.tool_call_parser, "--reasoning-parser": config.reasoning_parser}
        is_named = HARMONY_PARSER in flags.values()
        added = {token.content: token_id for token_id, token in tokenizer.added_tokens_decoder.items()}
        missing = [token for token in CONTROL_TOKENS if token not in added]
        if missing or not isinstance(template, ChatTemplate):
            if is_named:
                lacking = ", ".join(missing or CONTROL_TOKENS)
                raise StartupError(
                    f"the {HARMONY_PARSER} parser needs tokens that this model lacks: {lacking}"
                )
            return None
        if not is_named and template.source and MESSAGE not in template.source:
            return None
        for flag, parser in flags.items():
            if parser not in ("auto", "none", HARMONY_PARSER):
                raise StartupError(
                    f"{flag} {parser} can't read this model's Harmony format; use auto or {HARMONY_PARSER}"
                )
        return cls(template, {token: added[token] for token in CONTROL_TOKENS}, config)

    def eos_ids(self, given: frozenset[int]) -> frozenset[int]:
        """Correct the checkpoint's: early ones lack `<|call|>`, and some conversions list `<|end|>`."""
        return (given | {self.ids[RETURN], self.ids[CALL]}) - {self.ids[END]}

    def render(self, chat: Chat) -> str:
        if MESSAGE not in (self.template.source or ""):
            return self.template.render(chat)
        return harmony_prompt.render(self.template, chat)

    def prepare(
        self, submission: Submission, rendered: str, echo: str
    ) -> tuple[ParserSettings, Grammar | None]:
        """Return how to parse a request's output, and the grammar that constrains it, if any."""
        chat = submission.prompt
        answer = answer_rule(submission.params, submission.grammar_field)
        if not isinstance(chat, Chat):
            return ParserSettings(echo), answer and GrammarWriter(self.ids).write(answer, None, None)

        choice = chat.tools.choice if chat.tools else None
        offer = chat.tools if choice == "required" or (choice == "auto" and self.parses_calls) else None
        tools = offer.tools if offer else []
        settings = ParserSettings(
            echo,
            reasoning_parser=self.reasoning_parser,
            parallel=not offer or offer.parallel,
            tools={tool.name: {} for tool in tools},
            harmony_tokens={token_id: token for token, token_id in self.ids.items()},
            open_channel=open_channel(rendered),
        )
        has_budget = submission.params.thinking_token_budget is not None
        is_limited = has_budget or choice == "none" or rendered.endswith(NO_REASONING)
        is_enforced = answer or choice == "required" or any(tool.strict for tool in tools)
        # Once its answer has begun, the model needs no grammar to keep it from reasoning and calls.
        if is_enforced or (is_limited and settings.open_channel != "final"):
            return settings, reply_grammar(
                self.ids, rendered, None if choice == "required" else answer, offer
            )
        return settings, None

    def thinking_budget(self, submission: Submission, prompt: list[int]) -> ThinkingBudget | None:
        """Return the request's thinking budget, or None if it has none or no reasoning can follow."""
        if (num_tokens := submission.params.thinking_token_budget) is None:
            return None
        starts = (at for at in reversed(range(len(prompt))) if prompt[at] == self.ids[START])
        text = str(self.template.tokenizer.decode(prompt[next(starts, len(prompt)) :]))
        begun, opening = open_message(text), ASSISTANT + ANALYSIS
        is_open = open_channel(text) == "analysis"
        if not is_open and not opening.startswith(begun):
            return None
        return ThinkingBudget(num_tokens, opening.removeprefix(begun), END, self.ids[END], is_open)
