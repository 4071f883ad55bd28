"""The embedding and the output head. Each rank holds a shard of the vocabulary."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minisgl.core.cdiv import cdiv
from minisgl.core.model_spec import ModelSpec
from minisgl.distributed.group import Group
from minisgl.layers.linear import Linear
from minisgl.layers.norm import Normed
from minisgl.layers.weight_format import FLOATS, Piece
from minisgl.layers.weights import Runtime
from minisgl_kernels.gemm.epilogue import Epilogue


class Embedding(nn.Module):
    def __init__(self, name: str, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__()
        self.group, self.tokens = runtime.group, _shard(spec.vocab_size, runtime.group)
        self.weight = runtime.weight(Piece(name, (spec.vocab_size, spec.hidden_size), self.tokens))
        # Rounded to the dtype, as in training: in bfloat16, sqrt(5376) is 73.5 and not 73.32.
        self.factor = torch.tensor(spec.embedding_factor, dtype=runtime.dtype, device="cpu").item()

    def embed(self, token_ids: Tensor) -> Tensor:
        """Look up [tokens] as [tokens, hidden], times the model's factor."""
        rows = self._look_up(token_ids)
        return rows if self.factor == 1 else rows.mul_(self.factor)

    def _look_up(self, token_ids: Tensor) -> Tensor:
        """A rank contributes zeros for the tokens that it lacks."""
        if self.group.size == 1:
            return F.embedding(token_ids, self.weight)
        rows = token_ids - self.tokens.start
        held = rows.clamp(0, len(self.tokens) - 1)
        return self.group.all_reduce(F.embedding(held, self.weight).masked_fill_((held != rows)[:, None], 0))


class LMHead(Linear):
    def __init__(self, name: str, spec: ModelSpec, runtime: Runtime, embedding: Embedding) -> None:
        """A tied head uses the embedding's memory, unless it is prepacked: then it loads a copy."""
        tied, tokens = spec.tied_embeddings, embedding.tokens
        piece = (
            embedding.weight.pieces[0] if tied else Piece(name, (spec.vocab_size, spec.hidden_size), tokens)
        )
        shared = tied and runtime.linear_floats == FLOATS
        super().__init__(
            embedding.weight if shared else runtime.matrix(piece, quantisable=not tied), None, runtime
        )
        self.group, self.vocab_size, self.shard_size = runtime.group, spec.vocab_size, len(tokens)
        self.cap, self.kernels = spec.logit_cap, runtime.kernels

    def logits(self, inputs: Normed, out: Tensor) -> None:
        """Fill `out` [rows, vocabulary] in float32. All ranks get the same bits, and so sample alike."""
        self._project(inputs, out)
        if self.cap:
            self.kernels.soft_cap(out, self.cap)

    def _project(self, inputs: Normed, out: Tensor) -> None:
        if self.group.size == 1:
            self.multiply(inputs.hidden, Epilogue(inputs.norm, out=out))
            return
        ours = self.multiply(
            inputs.hidden, Epilogue(inputs.norm, out=out.new_empty(len(out), self.shard_size))
        )
        if padding := cdiv(self.vocab_size, self.group.size) - self.shard_size:
            ours = F.pad(ours, (0, padding))
        out.copy_(self.group.all_gather_columns(ours)[:, : self.vocab_size])


class StateHead(nn.Module):
    """An embedding model's stand-in for `LMHead`: the final hidden states take the place of the logits."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.kernels = runtime.kernels

    def logits(self, inputs: Normed, out: Tensor) -> None:
        out.copy_(self.kernels.add_normed(torch.zeros_like(inputs.hidden), *inputs))


def _shard(vocab_size: int, group: Group) -> range:
    """This rank's token ids. The vocabulary is padded to equal shards, so the last rank may hold fewer."""
    size = cdiv(vocab_size, group.size)
    return range(vocab_size)[group.rank * size :][:size]
