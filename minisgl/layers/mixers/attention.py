"""Grouped-query attention on a paged KV cache, with an optional sliding window and output gate."""

import torch
from torch import Tensor

from minisgl.attention.backend import Attend, AttentionShape
from minisgl.core.model_spec import AttentionSpec
from minisgl.distributed.group import Group
from minisgl.layers.linear import FusedLinear, OutputRows, RowParallelLinear
from minisgl.layers.mixers.mixer import CacheBuffer, CacheView, Mixer
from minisgl.layers.norm import Normed
from minisgl.layers.weight_format import Piece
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
    ) -> None:
        super().__init__()
        self.qkv = FusedLinear(_projections(name, spec, runtime.group), hidden_size, spec.qkv_bias, runtime)
        self.output = RowParallelLinear(
            f"{name}.o_proj", spec.num_heads * spec.head_dim, hidden_size, spec.output_bias, runtime
        )
        self.q_norm, self.k_norm = (
            runtime.weight(_norm_piece(f"{name}.{norm}.weight", count, spec, runtime.group, norm_offset))
            if spec.qk_norm
            else None
            for norm, count in (("q_norm", spec.num_heads), ("k_norm", spec.num_kv_heads))
        )
        self.spec, self.eps, self.runtime, self.window = spec, eps, runtime, spec.window
        # The head counts of this rank's shard.
        self.heads, self.kv_heads = (len(runtime.group.shard(n)) for n in (spec.num_heads, spec.num_kv_heads))
        buffer = CacheBuffer((self.kv_heads, spec.head_dim), runtime.cache_dtype)
        self.cache_layout = {"keys": buffer, "values": buffer}
        scales = runtime.kv_scales_of(name, spec.num_kv_heads) if runtime.kv_scales_of else None
        held = list(runtime.group.shard(spec.num_kv_heads))
        self.kv_scales = None if scales is None else scales[:, held].contiguous().to(runtime.device)
        # The QKV projection with any gates, the rotated queries, and the attention's output.
        all_heads = (3 + spec.gated) * self.heads + 2 * self.kv_heads
        self.activation_bytes = all_heads * spec.head_dim * runtime.dtype.itemsize

    def backend_shape(self, device: torch.device, max_rows: int) -> AttentionShape:
        spec, runtime = self.spec, self.runtime
        sizes = self.heads, self.kv_heads, spec.head_dim, spec.scale, max_rows
        return AttentionShape(*sizes, runtime.dtype, device, runtime.fp8_cache, runtime.kernels)

    def forward(
        self, inputs: Normed, cos_sin: Tensor, view: CacheView[Attend], kept: Tensor | None, residual: Tensor
    ) -> Tensor:
        keys, values, adjacent = self.cache["keys"], self.cache["values"], self.spec.rope.adjacent
        qkv, gates = self.qkv(inputs), None
        if self.spec.gated:
            qkv, gates = qkv.tensor_split([-self.heads * self.spec.head_dim], dim=1)
        means = self._mean_squares(qkv) if self.spec.qk_norm == "projection" else None
        queries = self.runtime.kernels.rotate_and_cache(
            *(qkv, cos_sin, keys, values, view.kv_indices),
            *(self.q_norm, self.k_norm, self.eps, means, adjacent, self.kv_scales),
        )
        attended = torch.empty_like(queries)
        view.attend(queries, keys, values, attended)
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


def _projections(name: str, spec: AttentionSpec, group: Group) -> list[OutputRows]:
    """This rank's queries, keys, values and then any gates, which `q_proj` holds behind each head's query."""
    dim, q_proj = spec.head_dim, f"{name}.q_proj"
    keys_and_values = [
        OutputRows(f"{name}.{letter}_proj", spec.num_kv_heads * dim, group.shard(spec.num_kv_heads, dim))
        for letter in "kv"
    ]
    if not spec.gated:
        return [OutputRows(q_proj, spec.num_heads * dim, group.shard(spec.num_heads, dim)), *keys_and_values]
    halves = [
        OutputRows(q_proj, 2 * spec.num_heads * dim, range(first, first + dim))
        for first in group.shard(spec.num_heads, 2 * dim)[::dim]
    ]
    return [*halves[::2], *keys_and_values, *halves[1::2]]


def _norm_piece(name: str, heads: int, spec: AttentionSpec, group: Group, offset: float) -> Piece:
    if spec.qk_norm == "head":
        return Piece(name, (spec.head_dim,), offset=offset)
    return Piece(name, (heads * spec.head_dim,), group.shard(heads, spec.head_dim), offset=offset)
