from dataclasses import dataclass, field

from minisgl.core.logprob import Logprob
from minisgl.core.messages import FinishReason, TextOutput
from minisgl.core.tools import ToolCall


@dataclass
class Completion:
    """All that one choice has produced so far."""

    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    prompt_ids: list[int] = field(default_factory=list)  # only if the client asked to see them
    token_ids: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    matched_stop: str | int | None = None
    error: str | None = None
    reasoning_pieces: list[str] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    pooled: bytes = b""
    weight_version: str = "0"  # of the weights that made its last token; with no token, those when it ended
    finish_order: int = 0  # how many of its request's choices had finished before it

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def reasoning(self) -> str:
        return "".join(self.reasoning_pieces)

    def add(self, output: TextOutput) -> None:
        self.num_cached_tokens = output.num_cached_tokens
        self.token_ids += output.token_ids
        self.pieces.append(output.text)
        self.finish_reason = output.finish_reason
        self.matched_stop = output.matched_stop
        self.pooled = output.pooled
        if output.token_ids or output.finish_reason != "abort" or not self.token_ids:
            self.weight_version = output.weight_version
        if output.reasoning:
            self.reasoning_pieces.append(output.reasoning)
        self.logprobs += output.logprobs or ()
        self.prompt_logprobs += output.prompt_logprobs or ()
        for piece in output.tool_calls or ():
            if piece.index == len(self.tool_calls):
                self.tool_calls.append(ToolCall(piece.index, piece.id, piece.name))
            self.tool_calls[piece.index].arguments += piece.arguments
