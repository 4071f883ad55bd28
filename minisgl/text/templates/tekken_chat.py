"""Turns a conversation into token ids with mistral-common, in place of a Jinja chat template."""

from typing import Any

from minisgl.core import RequestError, StartupError
from minisgl.core.errors import one_line
from minisgl.core.messages import Chat
from minisgl.text.templates.plain_messages import plain_messages
from minisgl.text.templates.tool_messages import described, with_short_ids
from minisgl.text.templates.turn_order import TurnOrder
from minisgl.text.tokenization.tekken import TekkenTokenizer


class TekkenChat:
    source = None
    tool_parser = "mistral"

    def __init__(self, tokenizer: TekkenTokenizer, override: str | None) -> None:
        if override:  # in a template's output, control tokens can't be told from a user's text
            raise StartupError("--chat-template can't go with tekken.json; it needs --tokenizer-mode hf")
        self.mistral = tokenizer.mistral
        # Before version 7 it refuses text beside calls, though the model may well write both.
        self.drops_preface = self.mistral.instruct_tokenizer.tokenizer.version.value in ("v2", "v3")
        controls = tokenizer.get_added_vocab()
        self.has_think_tokens = "[THINK]" in controls
        # Version 11, which brought [ARGS], has the one model that reasons between <think> tags in plain text.
        in_plain_text = "qwen3" if "[ARGS]" in controls else None
        self.reasoning_parser = "mistral" if self.has_think_tokens else in_plain_text
        self.tokenizer = tokenizer
        self.order = TurnOrder(self._try, ("system", "tool"))

    def render(self, chat: Chat) -> list[int]:
        plain = plain_messages(
            chat, knows_developer=False, style="parts" if self.has_think_tokens else "<think>"
        )
        # It refuses an empty reply, which a client sends back when the model got no further than reasoning.
        not_empty = [
            one for one in plain if one["role"] != "assistant" or one["content"] or "tool_calls" in one
        ]
        continues = chat.continue_final_message and (bool(not_empty) and not_empty[-1] is plain[-1])
        tools = [described(tool) for tool in chat.tools.tools] if chat.tools else None
        return self._encode(self.order.arrange(not_empty), tools, continues)

    def _try(self, messages: list[dict[str, Any]]) -> str | None:
        """Render a probe conversation, or return None if it is refused."""
        try:
            return str(self.tokenizer.decode(self._encode(messages, None, False)))
        except RequestError:
            return None

    def _encode(self, messages: list[dict[str, Any]], tools: Any, continues: bool) -> list[int]:
        from mistral_common.protocol.instruct.request import ChatCompletionRequest  # the package is optional

        accepted = [self._accepted(with_short_ids(message)) for message in messages]
        try:
            request = ChatCompletionRequest.from_openai(accepted, tools, continues)
            return self.mistral.encode_chat_completion(request).tokens
        except Exception as error:  # its own kinds, pydantic's and assertions
            raise RequestError(f"the tokenizer refused the messages: {one_line(error)}", "messages") from None

    def _accepted(self, message: dict[str, Any]) -> dict[str, Any]:
        calls = message.get("tool_calls")
        return {
            "role": message["role"],
            "content": "" if calls and self.drops_preface else message["content"],
            "tool_calls": calls,
            "tool_call_id": message.get("tool_call_id"),
            "reasoning_content": (self.has_think_tokens and message.get("reasoning_content")) or None,
        }
