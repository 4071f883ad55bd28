"""Which of a checkpoint's tensors make up one rank's shard of an attention layer."""

import re

from torch import Tensor

from minisgl.core.model_spec import AttentionSpec
from minisgl.distributed.group import Group
from minisgl.layers.linear import OutputRows
from minisgl.layers.weight_format import Piece
from minisgl.layers.weights import Runtime, Weight


def qkv_rows(name: str, spec: AttentionSpec, group: Group) -> list[OutputRows]:
    """This rank's queries, then any keys, values and gates. `q_proj` holds a gate behind each query."""
    dim, q_proj = spec.head_dim, f"{name}.q_proj"
    keys_and_values = [
        OutputRows(f"{name}.{letter}_proj", spec.num_kv_heads * dim, group.shard(spec.num_kv_heads, dim))
        for letter in "kv"[: spec.kv_projections]
    ]
    if not spec.gated:
        return [OutputRows(q_proj, spec.num_heads * dim, group.shard(spec.num_heads, dim)), *keys_and_values]
    halves = [
        OutputRows(q_proj, 2 * spec.num_heads * dim, range(first, first + dim))
        for first in group.shard(spec.num_heads, 2 * dim)[::dim]
    ]
    return [*halves[::2], *keys_and_values, *halves[1::2]]


def qk_norms(
    name: str, spec: AttentionSpec, runtime: Runtime, offset: float
) -> tuple[Weight | None, Weight | None]:
    """The weights of the queries' norm and of the keys', where the layer has them."""

    def norm(tensor: str, heads: int) -> Weight:
        if spec.qk_norm == "head":
            return runtime.weight(Piece(tensor, (spec.head_dim,), offset=offset))
        shard = runtime.group.shard(heads, spec.head_dim)
        return runtime.weight(Piece(tensor, (heads * spec.head_dim,), shard, offset=offset))

    return (
        norm(f"{name}.q_norm.weight", spec.num_heads) if spec.qk_norm else None,
        norm(f"{name}.k_norm.weight", spec.num_kv_heads) if spec.qk_norm and spec.kv_projections else None,
    )


def sinks_of(name: str, spec: AttentionSpec, runtime: Runtime) -> Weight | None:
    piece = Piece(f"{name}.sinks", (spec.num_heads,), runtime.group.shard(spec.num_heads))
    return runtime.weight(piece) if spec.sinks else None


def kv_scales_of(name: str, spec: AttentionSpec, runtime: Runtime) -> Tensor | None:
    """[2, this rank's KV heads]: the scales of the FP8 cache that the layer reads, if the files have any."""
    if spec.kv_from is not None:
        name = re.sub(r"(?<=layers\.)\d+", str(spec.kv_from), name)
    scales = runtime.kv_scales_of(name, spec.num_kv_heads) if runtime.kv_scales_of else None
    held = list(runtime.group.shard(spec.num_kv_heads))
    return None if scales is None else scales[:, held].contiguous().to(runtime.device)
