"""Linear attention by the gated delta rule. A sequence keeps a state of fixed size, and no KV cache."""

import torch
from torch import Tensor

from minisgl.core.model_spec import GatedDeltaSpec
from minisgl.distributed.group import Group
from minisgl.layers.linear import FusedLinear, OutputRows, RowParallelLinear
from minisgl.layers.mixers.mixer import CacheBuffer, CacheView, Mixer
from minisgl.layers.norm import Normed
from minisgl.layers.weight_format import Piece
from minisgl.layers.weights import Runtime
from minisgl_kernels.recurrent.gated_delta import GatedDeltaWeights, scratch_bytes
from minisgl_kernels.recurrent.rows import RecurrentPlan

_ROW_ALIGNMENT = 8  # cuBLAS needs its outputs in multiples of this for its fast kernels


class GatedDelta(Mixer[RecurrentPlan]):
    """A token gives a query, key and value, an output gate z, a write strength b and a decay a."""

    def __init__(
        self, name: str, spec: GatedDeltaSpec, hidden_size: int, eps: float, runtime: Runtime
    ) -> None:
        super().__init__()
        group, heads = runtime.group, runtime.group.shard(spec.num_heads)
        qkvz, ba = (_grouped_projections if spec.grouped else _separate_projections)(name, spec, group)
        self.qkvz_width = sum(len(part.rows) for part in qkvz)
        # One GEMM saves a launch. But b and a stay floats, even where the rest is quantised.
        quantised = runtime.quantised_format(*(part.piece(hidden_size) for part in qkvz))
        apart = bool(quantised or 2 * len(heads) % _ROW_ALIGNMENT)
        self.projection = FusedLinear(qkvz if apart else qkvz + ba, hidden_size, False, runtime, apart)
        self.ba = FusedLinear(ba, hidden_size, False, runtime, quantisable=False) if apart else None

        channels = _qkv_rows(f"{name}.conv1d.weight", spec, group)
        self.conv = runtime.weight(
            *(Piece(one, (size, 1, spec.conv_width), rows) for one, size, rows in channels)
        )
        self.a_log, self.dt_bias = (
            runtime.weight(Piece(f"{name}.{one}", (spec.num_heads,), heads), dtype=torch.float32)
            for one in ("A_log", "dt_bias")
        )
        self.norm = runtime.weight(Piece(f"{name}.norm.weight", (spec.value_dim,)))
        self.output = RowParallelLinear(
            f"{name}.out_proj", spec.num_heads * spec.value_dim, hidden_size, False, runtime
        )
        self.weights = GatedDeltaWeights(
            self.conv.data[:, 0], self.a_log.data, self.dt_bias.data, self.norm.data, eps
        )
        self.kernels, self.out_width = runtime.kernels, len(heads) * spec.value_dim

        self.cache_layout = {}
        self.state_layout = {
            "conv": CacheBuffer((spec.conv_width, len(self.conv)), runtime.dtype),
            "delta": CacheBuffer((len(heads), spec.key_dim, spec.value_dim), torch.float32),
        }
        # The projections, the output, and what the prefill kernels pass from one to the next.
        width = self.qkvz_width + 2 * len(heads) + self.out_width
        key_heads = len(group.shard(spec.num_key_heads))
        scratch = scratch_bytes(key_heads, len(heads), spec.key_dim, spec.value_dim, runtime.dtype.itemsize)
        self.activation_bytes = width * runtime.dtype.itemsize + scratch

    def backend_shape(self, device: torch.device, max_rows: int) -> None:
        return None

    def forward(
        self,
        inputs: Normed,
        cos_sin: Tensor,
        view: CacheView[RecurrentPlan],
        kept: Tensor | None,
        residual: Tensor,
    ) -> Tensor:
        if self.ba:
            qkvz, ba = self.projection(inputs), self.ba(inputs)
        else:
            qkvz, ba = self.projection(inputs).tensor_split([self.qkvz_width], dim=1)
        mixed = qkvz.new_empty(len(qkvz), self.out_width)
        operands = qkvz, ba, self.weights, self.state["conv"], self.state["delta"]
        if view.attend.decodes:
            self.kernels.gated_delta_decode(*operands, view.attend.decodes, mixed)
        for rows in filter(None, (view.attend.verified, view.attend.prefills)):
            self.kernels.gated_delta_prefill(*operands, rows, mixed)
        return self.output(mixed if kept is None else mixed.index_select(0, kept), residual)


def _qkv_rows(name: str, spec: GatedDeltaSpec, group: Group) -> list[OutputRows]:
    """This rank's rows of a tensor that has all queries, then all keys, then all values."""
    keys, values = group.shard(spec.num_key_heads, spec.key_dim), group.shard(spec.num_heads, spec.value_dim)
    key_size = spec.num_key_heads * spec.key_dim
    return [
        OutputRows(
            name, 2 * key_size + spec.num_heads * spec.value_dim, range(at + rows.start, at + rows.stop)
        )
        for at, rows in ((0, keys), (key_size, keys), (2 * key_size, values))
    ]


def _separate_projections(
    name: str, spec: GatedDeltaSpec, group: Group
) -> tuple[list[OutputRows], list[OutputRows]]:
    """This rank's rows for Q, K, V and Z, and for b and a, as Qwen3.5 stores them."""
    z, b, a = (
        OutputRows(f"{name}.in_proj_{letter}", spec.num_heads * dim, group.shard(spec.num_heads, dim))
        for letter, dim in (("z", spec.value_dim), ("b", 1), ("a", 1))
    )
    return [*_qkv_rows(f"{name}.in_proj_qkv", spec, group), z], [b, a]


def _grouped_projections(
    name: str, spec: GatedDeltaSpec, group: Group
) -> tuple[list[OutputRows], list[OutputRows]]:
    """The same rows as Qwen3-Next stores them: all that belongs to one key head, then all of the next."""

    def held_rows(projection: str, *fields: tuple[int, int]) -> list[OutputRows]:
        """A field is a number of heads, and the rows of each."""
        group_size = sum(count * dim for count, dim in fields) // spec.num_key_heads
        parts, field_start = [], 0
        for count, dim in fields:
            in_group = count // spec.num_key_heads
            for head in group.shard(count):
                first = head // in_group * group_size + field_start + head % in_group * dim
                parts.append(
                    OutputRows(projection, spec.num_key_heads * group_size, range(first, first + dim))
                )
            field_start += in_group * dim
        return parts

    key, value, scalar = (
        (spec.num_key_heads, spec.key_dim),
        (spec.num_heads, spec.value_dim),
        (spec.num_heads, 1),
    )
    return (
        held_rows(f"{name}.in_proj_qkvz", key, key, value, value),
        held_rows(f"{name}.in_proj_ba", scalar, scalar),
    )
