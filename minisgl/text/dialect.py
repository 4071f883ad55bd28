"""How the served model writes reasoning and calls, and so how a request's output is steered and read."""

from transformers import PreTrainedTokenizerBase

from minisgl.config import Config
from minisgl.core.messages import Chat, Grammar, Submission
from minisgl.core.reading import Reading
from minisgl.text.chat_template import ChatTemplate
from minisgl.text.content import text_of
from minisgl.text.formats import REASONING_FORMATS, TOOL_FORMATS
from minisgl.text.grammars import GrammarWriter, answer_rule
from minisgl.text.schemas import parameter_types
from minisgl.text.tekken_chat import TekkenChat

_FALLBACK = "hermes"  # what the prompt asks for where the template knows no tools


class Dialect:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, template: ChatTemplate | TekkenChat, config: Config
    ) -> None:
        self.tool_parser, self.reasoning_parser = config.tool_call_parser, config.reasoning_parser
        if self.tool_parser == "auto":
            self.tool_parser = template.tool_parser or _FALLBACK
        if self.reasoning_parser == "auto":
            self.reasoning_parser = template.reasoning_parser or "none"
        self.reasoning = REASONING_FORMATS.get(self.reasoning_parser)
        # llguidance takes added tokens in angle brackets for special ones too.
        self.control_ids = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        self.grammars = GrammarWriter(self.control_ids)

    def prepare(self, submission: Submission, rendered: str, echo: str) -> tuple[Reading, Grammar | None]:
        """`rendered` is the text of a chat's prompt, of which only the end matters."""
        chat = submission.prompt
        answer = answer_rule(submission.params, submission.grammar_field)
        if not isinstance(chat, Chat):
            return Reading(echo), answer and self.grammars.write(answer, None, None)

        markers: list[str] = []
        reasoning, reasoning_parser, is_open = None, "", False
        if self.reasoning and (state := self._first_state(chat, rendered)) != "closed":
            reasoning = self.reasoning, (is_open := state == "open")
            markers += self.reasoning.open, self.reasoning.close
            if self.reasoning.separates:
                reasoning_parser = self.reasoning_parser
            else:
                echo += self.reasoning.open

        offer, calls, tool_parser, tools = chat.tools, None, "", {}
        is_forced = offer is not None and offer.choice == "required"
        if offer and (is_forced or (offer.choice == "auto" and self.tool_parser != "none")):
            tool_parser = _FALLBACK if self.tool_parser == "none" else self.tool_parser
            form = TOOL_FORMATS[tool_parser]
            markers += form.markers
            tools = {tool.name: parameter_types(tool) if form.tags else {} for tool in offer.tools}
            # A grammar would turn tags into JSON, which is too high a price for a call that is optional.
            is_strict = form.open and not form.tags and any(tool.strict for tool in offer.tools)
            calls = (offer, form) if is_forced or is_strict or answer else None
            answer = None if is_forced else answer

        reading = Reading(
            echo,
            frozenset(self.control_ids[marker] for marker in markers if marker in self.control_ids),
            reasoning_parser,
            is_open,
            tool_parser,
            json_calls=calls is not None,
            parallel=not offer or offer.parallel,
            tools=tools,
        )
        return reading, self.grammars.write(answer, calls, reasoning) if answer or calls else None

    def _first_state(self, chat: Chat, rendered: str) -> str:
        """Whether the prompt leaves reasoning "open" or "closed", or leaves it to the "model"."""
        assert self.reasoning
        opening, closing = self.reasoning.open, self.reasoning.close
        # Not the last marker anywhere: a user may have typed one.
        if rendered.rstrip().endswith((opening, closing)):
            return "closed" if rendered.rstrip().endswith(closing) else "open"
        if chat.continue_final_message and (begun := text_of(chat.messages[-1].get("content"), "messages")):
            return "open" if begun.rfind(opening) > begun.rfind(closing) else "closed"
        return "model"
