import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minisgl.core.model_spec import ModelSpec
from minisgl.layers.weights import Piece, Placement


class VocabularyMatrix(nn.Module):
    """A row for each token: the embedding, the output head, or both where they are tied."""

    def __init__(self, name: str, spec: ModelSpec, placement: Placement) -> None:
        super().__init__()
        self.weight = placement.weight(Piece(name, (spec.vocab_size, spec.hidden_size)))

    def embed(self, token_ids: Tensor) -> Tensor:
        return F.embedding(token_ids, self.weight)

    def logits(self, hidden: Tensor) -> Tensor:
        """In float32. On a GPU they come straight from the accumulator, without a rounding in between."""
        if hidden.is_cuda and hidden.dtype != torch.float32:
            return torch.mm(hidden, self.weight.T, out_dtype=torch.float32)
        return F.linear(hidden, self.weight).float()
