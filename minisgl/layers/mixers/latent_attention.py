"""Multi-head latent attention (MLA), to all earlier tokens or only to those that an indexer chooses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minisgl.attention.backend import DenseLatentShape, LatentShape
from minisgl.attention.dense_latent_backend import DenseLatentPlan
from minisgl.attention.latent_backend import LatentPlan
from minisgl.core.model_spec import IndexerSpec, LatentSpec
from minisgl.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from minisgl.layers.mixers.mixer import CacheBuffer, CacheView, Mixer
from minisgl.layers.norm import Normed, RMSNorm
from minisgl.layers.weight_format import Piece
from minisgl.layers.weights import Runtime
from minisgl_kernels.gemm.quantised import saturate
from minisgl_kernels.latent.sparse import LatentCache

_INNER_EPS = 1e-6  # whatever the config says of the other norms


class LatentAttention(Mixer[LatentPlan | DenseLatentPlan]):
    """The cache holds one latent for all heads, from which each head's keys and values are projected."""

    def __init__(self, name: str, spec: LatentSpec, hidden_size: int, runtime: Runtime) -> None:
        super().__init__()
        heads, rank, rotary = spec.num_heads, spec.kv_rank, spec.rope.size
        self.spec, self.nope_dim = spec, spec.head_dim - rotary  # the part of a head that doesn't rotate
        if spec.query_rank:
            self.q_down = ReplicatedLinear(f"{name}.q_a_proj", hidden_size, spec.query_rank, runtime)
            self.q_norm = RMSNorm(f"{name}.q_a_layernorm", spec.query_rank, _INNER_EPS, runtime)
        q_up = {f"{name}.q_b_proj" if spec.query_rank else f"{name}.q_proj": heads}
        self.q_up = ColumnParallelLinear(q_up, spec.head_dim, spec.query_rank or hidden_size, False, runtime)
        self.kv_down = ReplicatedLinear(f"{name}.kv_a_proj_with_mqa", hidden_size, rank + rotary, runtime)
        self.kernels = runtime.kernels
        self.kv_norm = runtime.weight(Piece(f"{name}.kv_a_layernorm.weight", (rank,)))
        self.up_size = self.nope_dim + spec.value_dim
        shard = runtime.group.shard(heads, self.up_size)
        self.kv_up = runtime.weight(Piece(f"{name}.kv_b_proj.weight", (heads * self.up_size, rank), shard))
        self.output = RowParallelLinear(f"{name}.o_proj", heads * spec.value_dim, hidden_size, False, runtime)
        self.cache_layout = {
            "latents": CacheBuffer((rank,), runtime.cache_dtype),
            "rotary_keys": CacheBuffer((rotary,), runtime.dtype),
        }
        self.heads = len(runtime.group.shard(heads))
        # A head has its query, two vectors among the latents, and its value twice, or also in float32.
        width = self.heads * (spec.head_dim + 2 * rank + (2 if spec.top_k else 3) * spec.value_dim)
        width += 3 * (spec.query_rank or 0) + 2 * (rank + rotary)  # the down-projections, and normed copies
        self.indexer = None
        if (indexer := spec.indexer) and spec.top_k:
            self.indexer = Indexer(f"{name}.indexer", indexer, spec, hidden_size, runtime)
            self.cache_layout["index_keys"] = CacheBuffer((indexer.head_dim,), runtime.cache_dtype)
            # Its queries, and the int32 indices that it and the last indexer chose.
            width += indexer.num_heads * indexer.head_dim + 4 * spec.top_k
        self.activation_bytes = width * runtime.dtype.itemsize

    def backend_shape(self, device: torch.device, max_rows: int) -> LatentShape:
        if self.spec.top_k:
            return LatentShape(device, self.kernels)
        return DenseLatentShape(device, self.kernels, self.spec, self.heads, self.kv_up.dtype)

    def forward(
        self,
        inputs: Normed,
        cos_sin: Tensor,
        view: CacheView[LatentPlan | DenseLatentPlan],
        kept: Tensor | None,
        residual: Tensor,
    ) -> Tensor:
        hidden, spec, nope = self.kernels.rms_norm(inputs.hidden, *inputs.norm), self.spec, self.nope_dim
        latents, rotary_keys = self.kv_down(hidden).split([spec.kv_rank, spec.rope.size], dim=1)
        self.kernels.rotate_pairs(rotary_keys[:, None], cos_sin, spec.rope.adjacent)
        cache = LatentCache(
            _store(
                self.cache["latents"], view.kv_indices, F.rms_norm(latents, [spec.kv_rank], eps=_INNER_EPS)
            ),
            _store(self.cache["rotary_keys"], view.kv_indices, rotary_keys),
            self.kv_norm,
        )
        query_latents = self.q_norm(self.q_down(hidden)) if spec.query_rank else inputs
        if self.indexer:
            self.indexer(hidden, query_latents, cos_sin, self.cache["index_keys"], view)
        if kept is not None and not len(kept):
            return residual
        queries = self.q_up(query_latents).view(len(hidden), self.heads, -1)
        self.kernels.rotate_pairs(rotary_queries := queries[..., nope:], cos_sin, spec.rope.adjacent)
        if isinstance(view.attend, DenseLatentPlan):
            values = view.attend(queries, cache, self.kv_up, spec.scale).flatten(1)
            return self.output(values if kept is None else values.index_select(0, kept), residual)

        # Each token has its own keys, so expanding them would never pay: the queries absorb the projection.
        key_up, value_up = self.kv_up.view(-1, self.up_size, spec.kv_rank).split(
            [nope, spec.value_dim], dim=1
        )
        absorbed = torch.bmm(queries[..., :nope].transpose(0, 1), key_up)
        attended = view.attend(absorbed, rotary_queries, cache, view.positions, spec.scale)
        if kept is not None:
            attended = attended.index_select(1, kept)
        return self.output(torch.bmm(attended, value_up.mT).transpose(0, 1).flatten(1), residual)


class Indexer(nn.Module):
    """A small attention whose scores only rank the keys. Every rank runs all of it, and so chooses alike."""

    def __init__(
        self, name: str, spec: IndexerSpec, latent: LatentSpec, hidden_size: int, runtime: Runtime
    ) -> None:
        super().__init__()
        assert latent.query_rank and latent.top_k
        self.size, self.top_k, self.kernels = spec.head_dim, latent.top_k, runtime.kernels
        self.adjacent = spec.adjacent
        self.queries = ReplicatedLinear(
            f"{name}.wq_b", latent.query_rank, spec.num_heads * self.size, runtime
        )
        self.keys = ReplicatedLinear(f"{name}.wk", hidden_size, self.size, runtime)
        self.head_weights = ReplicatedLinear(
            f"{name}.weights_proj", hidden_size, spec.num_heads, runtime, quantisable=False
        )
        self.norm_weight = runtime.weight(Piece(f"{name}.k_norm.weight", (self.size,)))
        self.norm_bias = runtime.weight(Piece(f"{name}.k_norm.bias", (self.size,)))

    def forward(
        self,
        hidden: Tensor,
        query_latents: Normed,
        cos_sin: Tensor,
        cache: Tensor,
        view: CacheView[Any],
    ) -> None:
        """Caches the tokens' index keys, and leaves each token's choice of keys in the step's plan."""
        queries = self.queries(*query_latents).view(len(hidden), -1, self.size)
        keys = F.layer_norm(self.keys(hidden), [self.size], self.norm_weight, self.norm_bias, _INNER_EPS)
        for vectors in (queries, keys[:, None]):
            self.kernels.rotate_pairs(vectors[..., : 2 * cos_sin.shape[2]], cos_sin, self.adjacent)
        _store(cache, view.kv_indices, keys)
        # The reference also scales the scores by constants, which can't change their order.
        view.attend.choose_keys(queries, self.head_weights(hidden), cache, view.positions, self.top_k)


def _store(buffer: Tensor, kv_indices: Tensor, vectors: Tensor) -> Tensor:
    """Writes `vectors` to a cache buffer, and returns the buffer with its pages laid end to end."""
    flat = buffer.flatten(0, 1)
    flat[kv_indices] = saturate(vectors, buffer.dtype)
    return flat
