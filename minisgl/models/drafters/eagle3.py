"""EAGLE-3: a small drafter on the states of three of the model's layers, with a head for common tokens."""

from typing import Any

import torch
from torch import Tensor, nn

from minisgl.core.model_spec import AttentionSpec, ModelSpec
from minisgl.layers.linear import ReplicatedLinear
from minisgl.layers.mixers.attention import Attention
from minisgl.layers.mixers.mixer import CacheView
from minisgl.layers.norm import Normed, RMSNorm
from minisgl.layers.vocabulary import Embedding
from minisgl.layers.weights import Runtime
from minisgl.models.decoder import Block, Decoder
from minisgl.models.drafters.drafter import Drafter
from minisgl_kernels.gemm.epilogue import Epilogue

_FIRST = "layers.0"


class _FirstBlock(Block):
    """It takes an embedding and a state. Attention reads both, and the state is the residual."""

    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__(_FIRST, layer := spec.layers[0], spec, runtime)
        assert isinstance(layer.mixer, AttentionSpec) and spec.drafter
        size, eps = spec.hidden_size, layer.norm_eps
        self.mixer = Attention(f"{_FIRST}.self_attn", layer.mixer, size, eps, runtime, input_size=2 * size)
        self.state_norm = RMSNorm(f"{_FIRST}.hidden_norm", size, eps, runtime)
        self.rms_norm, self.norm_before_residual = runtime.kernels.rms_norm, spec.drafter.norm_before_residual

    def forward(self, x: Any, cos_sin: Tensor, view: CacheView[Any], kept: Tensor | None) -> Tensor:
        embeddings, states = self.mixer_norm(x[0]), self.state_norm(x[1])
        halves = [self.rms_norm(one.hidden, *one.norm) for one in (embeddings, states)]
        residual = halves[1] if self.norm_before_residual else states.hidden
        h = self.mixer(
            torch.cat(halves, dim=1),
            cos_sin,
            view,
            kept,
            residual if kept is None else residual.index_select(0, kept),
        )
        return self.mlp(self.mlp_norm(h), residual=h) if len(h) else h


class _Head(ReplicatedLinear):
    """Scores some of the model's tokens, and rules out the others."""

    token_ids: Tensor  # [head_size]: each row's token. The loader sets it

    def logits(self, inputs: Normed, out: Tensor) -> None:
        scores = self.multiply(
            inputs.hidden, Epilogue(inputs.norm, out=out.new_empty(len(out), len(self.token_ids)))
        )
        out.fill_(-torch.inf).index_copy_(1, self.token_ids, scores)


class Eagle3(Drafter):
    def __init__(self, spec: ModelSpec, runtime: Runtime, target: Decoder) -> None:
        later = [Block(f"layers.{n}", layer, spec, runtime) for n, layer in enumerate(spec.layers) if n]
        super().__init__(spec, runtime, [_FirstBlock(spec, runtime), *later])
        drafter, size, eps = self.drafter, spec.hidden_size, spec.norm_eps
        self.input_norm = (
            RMSNorm("input_norm", self.feature_size, eps, runtime) if drafter.norm_before_fc else None
        )
        count = len(drafter.taps) * drafter.fc_norm
        self.fc_norms = nn.ModuleList(
            RMSNorm(f"fc_norm.{n}", drafter.target_size, eps, runtime) for n in range(count)
        )
        self.fc = ReplicatedLinear("fc", self.feature_size, size, runtime)
        self.norm = RMSNorm("norm", size, eps, runtime)
        self.head = _Head("lm_head", size, drafter.head_size, runtime)
        if drafter.own_embedding:
            self.embedding = Embedding("embed_tokens.weight", spec, runtime)
        else:
            self.borrow("embedding", target.embedding)

    def _reduce(self, features: Tensor) -> Tensor:
        if self.input_norm:
            features = self.normed(self.input_norm, features)
        if self.fc_norms:
            parts: Any = zip(self.fc_norms, features.chunk(len(self.fc_norms), dim=1), strict=True)
            features = torch.cat([self.normed(norm, part.contiguous()) for norm, part in parts], dim=1)
        return self.fc(features)

    def _combine(self, embeddings: Tensor, states: Tensor) -> Any:
        return embeddings, states
