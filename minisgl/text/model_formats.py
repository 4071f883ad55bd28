"""Chooses the tool-call and reasoning formats, and from them each request's parser settings and grammar."""

from transformers import PreTrainedTokenizerBase

from minisgl.config import Config
from minisgl.core.messages import Chat, Grammar, Prompt, Submission, ThinkingBudget
from minisgl.core.parser_settings import ParserSettings
from minisgl.text.formats import REASONING_FORMATS, TOOL_FORMATS, ReasoningFormat, pieces_of
from minisgl.text.grammars.schemas import parameter_types
from minisgl.text.grammars.writer import GrammarWriter, answer_rule
from minisgl.text.templates.chat_template import ChatTemplate
from minisgl.text.templates.content import text_of
from minisgl.text.templates.tekken_chat import TekkenChat

_FALLBACK = "hermes"  # what the prompt asks for where the template knows no tools
_MARKER_TOKENS = 32  # enough to hold a marker, and the space after it


class ModelFormats:
    """The served model's tool-call and reasoning formats, from the flags or detected from its template."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, template: ChatTemplate | TekkenChat, config: Config
    ) -> None:
        self.tool_parser, self.reasoning_parser = config.tool_call_parser, config.reasoning_parser
        if self.tool_parser == "auto":
            self.tool_parser = template.tool_parser or _FALLBACK
        if self.reasoning_parser == "auto":
            self.reasoning_parser = template.reasoning_parser or "none"
        self.reasoning = REASONING_FORMATS.get(self.reasoning_parser)
        self.tokenizer = tokenizer
        # A budget holds even where the reply is not parsed.
        self.budget_markers = self.reasoning or REASONING_FORMATS.get(template.reasoning_parser or "")
        # llguidance takes added tokens in angle brackets for special ones too.
        self.control_ids = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        self.grammars = GrammarWriter(self.control_ids)

    def eos_ids(self, listed: frozenset[int]) -> frozenset[int]:
        """Add the token with which the model waits for results, which a checkpoint may not list."""
        form = TOOL_FORMATS.get(self.tool_parser)
        return listed | {self.control_ids[form.stop]} if form and form.stop in self.control_ids else listed

    def prepare(
        self, submission: Submission, rendered: str, echo: str
    ) -> tuple[ParserSettings, Grammar | None]:
        """Return how to parse a request's output, and the grammar that constrains it, if any.

        `rendered` is a chat's prompt text, whose end tells whether reasoning is already open.
        """
        chat = submission.prompt
        answer = answer_rule(submission.params, submission.grammar_field)
        if not isinstance(chat, Chat):
            return ParserSettings(echo), answer and self.grammars.write(answer, None, None)

        markers: list[str] = []
        reasoning, reasoning_parser, is_open = None, "", False
        if self.reasoning and (state := _first_state(chat, rendered, self.reasoning)) != "closed":
            reasoning = self.reasoning, (is_open := state == "open")
            markers += self.reasoning.open, self.reasoning.close
            reasoning_parser = self.reasoning_parser
            if not self.reasoning.separates:
                echo += self.reasoning.open

        offer, calls, tool_parser, tools = chat.tools, None, "", {}
        is_forced = offer is not None and offer.choice == "required"
        if offer and (is_forced or (offer.choice == "auto" and self.tool_parser != "none")):
            tool_parser = _FALLBACK if self.tool_parser == "none" else self.tool_parser
            form = TOOL_FORMATS[tool_parser]
            markers += form.markers
            tools = {
                tool.name: parameter_types(tool) if form.tags or form.frame else {} for tool in offer.tools
            }
            # A grammar would turn tags into JSON, which is too high a price for a call that is optional.
            is_strict = form.open and form.has_own_grammar and any(tool.strict for tool in offer.tools)
            calls = (offer, form) if is_forced or is_strict or answer else None
            answer = None if is_forced else answer

        pieces = (piece for marker in markers for piece in pieces_of(marker))
        settings = ParserSettings(
            echo,
            frozenset(self.control_ids[piece] for piece in pieces if piece in self.control_ids),
            reasoning_parser,
            is_open,
            tool_parser,
            json_calls=calls is not None and not calls[1].has_own_grammar,
            parallel=not offer or offer.parallel,
            tools=tools,
        )
        return settings, self.grammars.write(answer, calls, reasoning) if answer or calls else None

    def thinking_budget(self, submission: Submission, prompt: list[int]) -> ThinkingBudget | None:
        """Return the request's thinking budget, or None if it has none or no reasoning can follow."""
        num_tokens, markers = submission.params.thinking_token_budget, self.budget_markers
        if num_tokens is None or markers is None:
            return None
        is_chat = isinstance(submission.prompt, Chat)
        text = str(self.tokenizer.decode(prompt[-_MARKER_TOKENS:] if is_chat else prompt))
        if (state := _first_state(submission.prompt, text, markers)) == "closed":
            return None
        closing_id = self.control_ids.get(markers.close)
        return ThinkingBudget(num_tokens, markers.open, markers.close, closing_id, state == "open")


def _first_state(prompt: Prompt, text: str, markers: ReasoningFormat) -> str:
    """Return whether the prompt leaves reasoning "open" or "closed", or leaves it to the "model"."""
    opening, closing = markers.open, markers.close
    if text.rstrip().endswith((opening, closing)):
        return "closed" if text.rstrip().endswith(closing) else "open"
    if not isinstance(prompt, Chat):
        return "open" if text.rfind(opening) > text.rfind(closing) else "model"
    # In a chat, not the last marker anywhere: a user may have typed one.
    if prompt.continue_final_message and (begun := text_of(prompt.messages[-1].get("content"), "messages")):
        return "open" if begun.rfind(opening) > begun.rfind(closing) else "closed"
    return "model"
