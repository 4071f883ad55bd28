"""Grouped-query attention on a paged KV cache, with an optional sliding window, sinks and output gate."""

import torch
from torch import Tensor

from minisgl.attention.backend import Attend, AttentionShape
from minisgl.core.model_spec import AttentionSpec
from minisgl.layers.linear import FusedLinear, RowParallelLinear
from minisgl.layers.mixers.attention_weights import kv_scales_of, qk_norms, qkv_rows, sinks_of
from minisgl.layers.mixers.mixer import CacheBuffer, CacheView, Mixer
from minisgl.layers.norm import Normed
from minisgl.layers.weights import Runtime


class Attention(Mixer[Attend]):
    def __init__(
        self,
        name: str,
        spec: AttentionSpec,
        hidden_size: int,
        eps: float,
        runtime: Runtime,
        norm_offset: float = 0.0,
        input_size: int | None = None,
    ) -> None:
        super().__init__()
        self.qkv = FusedLinear(
            qkv_rows(name, spec, runtime.group), input_size or hidden_size, spec.qkv_bias, runtime
        )
        self.output = RowParallelLinear(
            f"{name}.o_proj", spec.num_heads * spec.head_dim, hidden_size, spec.output_bias, runtime
        )
        self.q_norm, self.k_norm = qk_norms(name, spec, runtime, norm_offset)
        self.sinks, self.kv_scales = sinks_of(name, spec, runtime), kv_scales_of(name, spec, runtime)
        self.spec, self.eps, self.runtime, self.window = spec, eps, runtime, spec.window
        # The head counts of this rank's shard.
        self.heads, self.kv_heads = (len(runtime.group.shard(n)) for n in (spec.num_heads, spec.num_kv_heads))
        buffer = CacheBuffer((self.kv_heads, spec.head_dim), runtime.cache_dtype)
        self.cache_layout = {"keys": buffer, "values": buffer} if spec.kv_from is None else {}
        self.kv_from = spec.kv_from
        # The QKV projection with any gates, the rotated queries, and the attention's output.
        all_heads = (3 + spec.gated) * self.heads + spec.kv_projections * self.kv_heads
        self.activation_bytes = all_heads * spec.head_dim * runtime.dtype.itemsize

    def backend_shape(self, device: torch.device, max_rows: int) -> AttentionShape:
        spec, runtime = self.spec, self.runtime
        sizes = self.heads, self.kv_heads, spec.head_dim, spec.scale, max_rows
        return AttentionShape(*sizes, runtime.dtype, device, runtime.fp8_cache, runtime.kernels, spec.sinks)

    def forward(
        self,
        inputs: Normed,
        cos_sin: Tensor,
        view: CacheView[Attend],
        kept: Tensor | None,
        residual: Tensor | None,
    ) -> Tensor:
        spec, keys, values = self.spec, self.cache["keys"], self.cache["values"]
        qkv, gates, scaling = self.qkv(inputs), None, spec.query_scaling
        if spec.gated:
            qkv, gates = qkv.tensor_split([-self.heads * spec.head_dim], dim=1)
        means = self._mean_squares(qkv) if spec.qk_norm == "projection" else None
        queries = self.runtime.kernels.rotate_and_cache(
            qkv,
            cos_sin if spec.rope else None,
            keys,
            values,
            view.kv_indices,
            q_norm=self.q_norm,
            k_norm=self.k_norm,
            eps=self.eps,
            means=means,
            adjacent=bool(spec.rope and spec.rope.adjacent),
            scales=self.kv_scales,
            kv_projections=spec.kv_projections,
            value_norm=spec.value_norm,
            query_scaling=scaling and (view.positions, scaling.beta, scaling.original_length),
        )
        if kept is not None and residual is not None and not len(kept):
            return residual
        attended = torch.empty_like(queries)
        view.attend(queries, keys, values, attended, sinks=self.sinks)
        if self.kv_scales is not None:
            attended.view(len(attended), self.kv_heads, -1).mul_(self.kv_scales[1, :, None])
        if gates is not None:
            self.runtime.kernels.multiply_by_sigmoid(attended.flatten(1), gates)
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
