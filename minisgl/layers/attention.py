from typing import NamedTuple

import torch
from torch import Tensor, nn

from minisgl.core.model_spec import ModelSpec
from minisgl.layers.batch import Batch
from minisgl.layers.linear import Linear
from minisgl.layers.weights import Piece, Placement
from minisgl_kernels.rope import rotate_and_cache


class CacheBuffer(NamedTuple):
    """What one token takes in one of a layer's buffers."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Attention(nn.Module):
    """Grouped-query attention. The worker allocates `cache` as `cache_layout` describes it."""

    def __init__(self, name: str, spec: ModelSpec, window: int | None, placement: Placement) -> None:
        super().__init__()
        q_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        projections = {f"{name}.q_proj": q_size, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
        self.qkv = Linear(projections, spec.hidden_size, spec.qkv_bias, placement)
        self.output = Linear({f"{name}.o_proj": spec.hidden_size}, q_size, spec.output_bias, placement)
        self.q_norm, self.k_norm = (
            placement.weight(Piece(f"{name}.{norm}.weight", (spec.head_dim,))) if spec.qk_norm else None
            for norm in ("q_norm", "k_norm")
        )
        self.eps = spec.norm_eps
        self.window = window
        cell = CacheBuffer((spec.num_kv_heads, spec.head_dim), placement.dtype)
        self.cache_layout = {"keys": cell, "values": cell}
        self.cache: dict[str, Tensor] = {}

    def forward(self, hidden: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        keys, values = self.cache["keys"], self.cache["values"]
        queries = rotate_and_cache(
            self.qkv(hidden), cos_sin, keys, values, batch.cells, self.q_norm, self.k_norm, self.eps
        )
        attended = torch.empty_like(queries)
        for attend in batch.attends:
            attend(queries, keys, values, attended, window=self.window)
        return self.output(attended.flatten(1))
