"""Our own kernels. They plan on the device, so a graph can hold any kind of step."""

from functools import partial

from torch import Tensor

from minisgl.attention.backend import Attend, AttentionBackend, AttentionShape, Rows
from minisgl.attention.long_prompts import LongPrompts
from minisgl_kernels.decode import decode_attention, schedule_decode
from minisgl_kernels.prefill import prefill_attention


class TritonBackend(AttentionBackend):
    name = "triton"
    plans_on_device = True

    def __init__(self, shape: AttentionShape) -> None:
        self.shape = shape

    def plan_decode(self, rows: Rows) -> Attend:
        from minisgl_kernels.decode_triton import num_stretches  # a CPU build of torch has no triton

        shape = self.shape
        stretches = num_stretches(
            len(rows.lengths), shape.kv_heads, shape.head_dim * shape.dtype.itemsize, shape.device
        )
        schedules = {
            window: schedule_decode(
                rows.paged.lengths,
                rows.shared.lengths if rows.shared and not window else None,
                window,
                stretches,
            )
            for window in shape.windows
        }

        def attend(queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, *, window: int | None) -> None:
            decode_attention(
                queries,
                keys,
                values,
                out,
                rows.paged,
                window,
                schedules[window],
                None if window else rows.shared,
            )

        return attend

    def plan_prefill(self, rows: Rows) -> Attend:
        if long_prompts := LongPrompts.find(rows, self.shape):
            return long_prompts.attend
        return partial(prefill_attention, rows=rows.paged)
