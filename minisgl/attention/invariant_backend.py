"""Batch-invariant attention, for --deterministic: a token has the same bits in a decode or in any chunk."""

from functools import partial

from minisgl.attention.backend import Attend, AttentionBackend, AttentionShape, Rows


class InvariantBackend(AttentionBackend):
    plans_on_device = True

    def __init__(self, shape: AttentionShape) -> None:
        self.on_cpu, self.shape = shape.device.type == "cpu", shape
        self.name = "torch" if self.on_cpu else "triton"

    def scratch_tokens(self, context: int) -> int:
        return context if self.on_cpu else 0

    def plan_prefill(self, rows: Rows) -> Attend:
        shape = self.shape
        return partial(
            shape.kernels.prefill_attention,
            rows=rows.paged,
            window=rows.window,
            scale=shape.scale,
            lookahead=rows.lookahead,
        )

    def plan_decode(self, rows: Rows) -> Attend:
        return self.plan_prefill(rows)
