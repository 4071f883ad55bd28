from dataclasses import dataclass, field

from minisgl.core.messages import FinishReason, TextOutput


@dataclass
class Completion:
    """All that one choice has produced so far."""

    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    token_ids: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    matched_stop: str | int | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def add(self, output: TextOutput) -> None:
        self.num_cached_tokens = output.num_cached_tokens
        self.token_ids += output.token_ids
        self.pieces.append(output.text)
        self.finish_reason = output.finish_reason
        self.matched_stop = output.matched_stop
