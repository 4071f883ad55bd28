"""Our own kernels. They read the page table on the device, so there is nothing to plan."""

from functools import partial

from minisgl.attention.backend import Attend, AttentionBackend, Rows
from minisgl_kernels.attention import decode_attention, prefill_attention


class TritonBackend(AttentionBackend):
    name = "triton"

    def plan_decode(self, rows: Rows) -> Attend:
        return partial(decode_attention, rows=rows.paged)

    def plan_prefill(self, rows: Rows) -> Attend:
        return partial(prefill_attention, rows=rows.paged)
