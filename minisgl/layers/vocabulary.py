import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minisgl.core.model_spec import ModelSpec
from minisgl.layers.weights import Piece, Placement


class VocabularyMatrix(nn.Module):
    """A row for each token: the embedding, the output head, or both where they are tied."""

    def __init__(self, name: str, spec: ModelSpec, placement: Placement) -> None:
        super().__init__()
        self.group, self.vocab_size = placement.group, spec.vocab_size
        # The vocabulary is padded to equal shares, so the last rank may hold fewer real tokens.
        self.padded_share = -(-spec.vocab_size // self.group.size)
        self.tokens = range(spec.vocab_size)[self.group.rank * self.padded_share :][: self.padded_share]
        self.weight = placement.weight(Piece(name, (spec.vocab_size, spec.hidden_size), self.tokens))

    def embed(self, token_ids: Tensor) -> Tensor:
        if self.group.size == 1:
            return F.embedding(token_ids, self.weight)
        rows = token_ids - self.tokens.start
        held = rows.clamp(0, len(self.tokens) - 1)
        return self.group.sum(F.embedding(held, self.weight).masked_fill_((held != rows)[:, None], 0))

    def logits(self, hidden: Tensor) -> Tensor:
        """Of the whole vocabulary, in float32. Every rank gets the same bits, and so samples the same."""
        if hidden.is_cuda and hidden.dtype != torch.float32:
            logits = torch.mm(hidden, self.weight.T, out_dtype=torch.float32)
        else:
            logits = F.linear(hidden, self.weight).float()
        if padding := self.padded_share - len(self.tokens):
            logits = F.pad(logits, (0, padding))
        return self.group.join_columns(logits)[:, : self.vocab_size].contiguous()
