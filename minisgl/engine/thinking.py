"""Thinking budgets: follows a request's reasoning, and says when its closing marker must be forced."""

from llguidance import LLTokenizer

from minisgl.core.messages import ThinkingBudget

# More tokens than can be in flight, draft tokens included. Until then a request needs no mask.
_MASK_MARGIN = 16


class Thought:
    """One request's reasoning so far. Markers are found in the bytes, however the model splits them."""

    def __init__(self, budget: ThinkingBudget, tokenizer: LLTokenizer) -> None:
        self.tokenizer = tokenizer
        self.opening, self.closing = budget.opening.encode(), budget.closing.encode()
        self.is_open, self.has_ended = budget.is_open, False
        self.num_tokens_left = budget.num_tokens
        one_token = [] if budget.closing_id is None else [budget.closing_id]
        self.closing_ids = one_token or tokenizer.tokenize_str(budget.closing)  # those not yet forced
        self.tail = b""  # the last bytes, which may be the start of a marker

    @property
    def is_near_its_budget(self) -> bool:
        return self.num_tokens_left < _MASK_MARGIN

    @property
    def forced_token(self) -> int | None:
        return self.closing_ids[0] if self.is_open and self.num_tokens_left <= 0 else None

    def append(self, token: int) -> None:
        text = self.tail + self.tokenizer.decode_bytes([token])
        if not self.is_open:  # reasoning can only open a reply
            self.tail = text.lstrip()
            self.is_open = self.tail.startswith(self.opening)
            self.has_ended = not (self.is_open or self.opening.startswith(self.tail))
            return
        if token == self.forced_token:
            del self.closing_ids[0]
        self.num_tokens_left -= 1
        self.tail = text[-len(self.closing) :]
        self.has_ended = self.closing in text or not self.closing_ids
