"""Grouped-query attention on a paged KV cache, with an optional sliding window."""

import torch
from torch import Tensor

from minisgl.attention.backend import Attend, AttentionShape
from minisgl.core.model_spec import AttentionSpec
from minisgl.layers.linear import ColumnParallelLinear, RowParallelLinear
from minisgl.layers.mixers.mixer import CacheBuffer, CacheView, Mixer
from minisgl.layers.norm import Normed
from minisgl.layers.weight_format import Piece
from minisgl.layers.weights import Runtime


class Attention(Mixer[Attend]):
    def __init__(
        self, name: str, spec: AttentionSpec, hidden_size: int, eps: float, runtime: Runtime
    ) -> None:
        super().__init__()
        heads = {
            f"{name}.q_proj": spec.num_heads,
            f"{name}.k_proj": spec.num_kv_heads,
            f"{name}.v_proj": spec.num_kv_heads,
        }
        self.qkv = ColumnParallelLinear(heads, spec.head_dim, hidden_size, spec.qkv_bias, runtime)
        self.output = RowParallelLinear(
            f"{name}.o_proj", spec.num_heads * spec.head_dim, hidden_size, spec.output_bias, runtime
        )
        self.q_norm, self.k_norm = (
            runtime.weight(_norm_piece(f"{name}.{norm}.weight", count, spec, runtime))
            if spec.qk_norm
            else None
            for norm, count in (("q_norm", spec.num_heads), ("k_norm", spec.num_kv_heads))
        )
        self.spec, self.eps, self.runtime, self.window = spec, eps, runtime, spec.window
        # The head counts of this rank's shard.
        self.heads, self.kv_heads = (len(runtime.group.shard(n)) for n in (spec.num_heads, spec.num_kv_heads))
        buffer = CacheBuffer((self.kv_heads, spec.head_dim), runtime.cache_dtype)
        self.cache_layout = {"keys": buffer, "values": buffer}
        # The QKV projection, the rotated queries, and the attention's output.
        self.activation_bytes = (3 * self.heads + 2 * self.kv_heads) * spec.head_dim * runtime.dtype.itemsize

    def backend_shape(self, device: torch.device, max_rows: int) -> AttentionShape:
        spec, runtime = self.spec, self.runtime
        sizes = self.heads, self.kv_heads, spec.head_dim, spec.scale, max_rows
        return AttentionShape(*sizes, runtime.dtype, device, runtime.fp8_cache, runtime.kernels)

    def forward(
        self, inputs: Normed, cos_sin: Tensor, view: CacheView[Attend], kept: Tensor | None, residual: Tensor
    ) -> Tensor:
        keys, values, adjacent = self.cache["keys"], self.cache["values"], self.spec.rope.adjacent
        qkv = self.qkv(inputs)
        means = self._mean_squares(qkv) if self.spec.qk_norm == "projection" else None
        queries = self.runtime.kernels.rotate_and_cache(
            qkv, cos_sin, keys, values, view.kv_indices, self.q_norm, self.k_norm, self.eps, means, adjacent
        )
        attended = torch.empty_like(queries)
        view.attend(queries, keys, values, attended)
        if kept is not None:
            attended = attended.index_select(0, kept)
        return self.output(attended.flatten(1), residual)

    def _mean_squares(self, qkv: Tensor) -> Tensor:
        """[tokens, 2]: the mean square of each token's queries, and of its keys, over all ranks' heads."""
        group, head_dim = self.runtime.group, self.spec.head_dim
        # In the mean of the ranks' means, a KV head counts once however many ranks hold it.
        return group.all_reduce(
            self.runtime.kernels.mean_squares(
                qkv, self.heads * head_dim, self.kv_heads * head_dim, 1 / group.size
            )
        )


def _norm_piece(name: str, heads: int, spec: AttentionSpec, runtime: Runtime) -> Piece:
    if spec.qk_norm == "head":
        return Piece(name, (spec.head_dim,))
    return Piece(name, (heads * spec.head_dim,), runtime.group.shard(heads, spec.head_dim))
