"""Our own Triton kernels. They plan on the device, so a CUDA graph can hold any kind of step."""

from functools import partial

from minisgl.attention.backend import Attend, AttentionBackend, AttentionShape, Rows
from minisgl.attention.long_prompts import LongPrompts, is_long, max_gathered_tokens
from minisgl.core.plan import StepPlan
from minisgl_kernels.attention.decode_tiling import num_kv_splits
from minisgl_kernels.card import card_of

# Multiplications in one layer's scores. From here on, attention outlasts the launches of an eager layer.
_MIN_EAGER_WORK = 2**36


class TritonBackend(AttentionBackend):
    name = "triton"
    plans_on_device = True

    def __init__(self, shape: AttentionShape) -> None:
        self.shape = shape

    def plan_decode(self, rows: Rows) -> Attend:
        shape = self.shape
        item_bytes = 1 if shape.fp8_cache else shape.dtype.itemsize
        num_splits = num_kv_splits(
            len(rows.lengths), shape.kv_heads, shape.head_dim, item_bytes, card_of(shape.device), rows.window
        )
        shared = None if rows.window else rows.shared
        schedule = shape.kernels.schedule_decode(
            rows.paged.lengths, shared.lengths if shared else None, rows.window, num_splits
        )
        return partial(
            shape.kernels.decode_attention,
            rows=rows.paged,
            window=rows.window,
            schedule=schedule,
            shared=shared,
            scale=shape.scale,
        )

    def plan_prefill(self, rows: Rows) -> Attend:
        shape = self.shape
        if long_prompts := LongPrompts.find(rows, shape):
            return long_prompts.attend
        return partial(
            shape.kernels.prefill_attention,
            rows=rows.paged,
            window=rows.window,
            scale=shape.scale,
            lookahead=rows.lookahead,
        )

    def prefers_eager(self, step: StepPlan) -> bool:
        shape, first = self.shape, step.num_decodes
        return any(
            count * length * shape.heads * shape.head_dim >= _MIN_EAGER_WORK and is_long(count, length, shape)
            for count, length in zip(step.counts[first:], step.lengths[first:], strict=True)
        )

    def scratch_tokens(self, context: int) -> int:
        return min(context, max_gathered_tokens(self.shape))
