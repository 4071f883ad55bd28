import torch.nn.functional as F
from torch import Tensor, nn

from minisgl.core.model_spec import ModelSpec
from minisgl.layers.norm import Normed
from minisgl.layers.weights import Piece, Placement


class VocabularyMatrix(nn.Module):
    """A row for each token: the embedding, the output head, or both where they are tied."""

    def __init__(self, name: str, spec: ModelSpec, placement: Placement) -> None:
        super().__init__()
        self.group, self.vocab_size = placement.group, spec.vocab_size
        self.linear = placement.linear
        # The vocabulary is padded to equal shares, so the last rank may hold fewer real tokens.
        self.padded_share = -(-spec.vocab_size // self.group.size)
        self.tokens = range(spec.vocab_size)[self.group.rank * self.padded_share :][: self.padded_share]
        self.weight = placement.weight(Piece(name, (spec.vocab_size, spec.hidden_size), self.tokens))
        self.packed: Tensor | None = None  # a CPU's copy for the head, in which rows can't be looked up

    def embed(self, token_ids: Tensor) -> Tensor:
        if self.group.size == 1:
            return F.embedding(token_ids, self.weight)
        rows = token_ids - self.tokens.start
        held = rows.clamp(0, len(self.tokens) - 1)
        return self.group.sum(F.embedding(held, self.weight).masked_fill_((held != rows)[:, None], 0))

    def logits(self, inputs: Normed, out: Tensor) -> None:
        """Of the whole vocabulary, in float32. Every rank gets the same bits, and so samples the same."""
        weight = self.weight if self.packed is None else self.packed
        if self.group.size == 1:
            self.linear(inputs.hidden, weight, norm=inputs.norm, out=out)
            return
        ours = self.linear(
            inputs.hidden, weight, norm=inputs.norm, out=out.new_empty(len(out), len(self.tokens))
        )
        if padding := self.padded_share - len(self.tokens):
            ours = F.pad(ours, (0, padding))
        out.copy_(self.group.join_columns(ours)[:, : self.vocab_size])
