"""TensorRT-LLM's kernels, as FlashInfer ships them. They plan on the device, from a table of pages."""

import logging
from typing import Any

import torch
from torch import Tensor

from minisgl.attention.backend import Attend, AttentionBackend, AttentionShape, Rows
from minisgl.attention.flashinfer_backend import FlashInferBackend
from minisgl.attention.requirements import card_generation, refuse, require_flashinfer, require_shape

logger = logging.getLogger(__name__)

_PAGE_SIZES = (16, 32, 64)
_WORKSPACE_BYTES = 256 * 2**20


class TrtllmBackend(AttentionBackend):
    name = "trtllm"

    def __init__(self, shape: AttentionShape, does_prefill: bool) -> None:
        require_shape("trtllm", shape, (64, 128, 256), "64, 128 or 256")
        if card_generation(shape) not in (9, 10, 12):
            refuse("trtllm", "needs a Hopper or Blackwell GPU")
        self.library = require_flashinfer("trtllm")
        self.shape = shape
        # It holds counters, which must start at zero.
        self.workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=shape.device)
        self.other_prefill = None
        if does_prefill and card_generation(shape) != 10:
            logger.warning(
                "TensorRT-LLM's prefill comes prebuilt only for B200-class GPUs; using FlashInfer's"
            )
            self.other_prefill = FlashInferBackend(shape, "trtllm")

    def page_size_for(self, wanted: int, decoding: bool) -> int:
        return next((size for size in _PAGE_SIZES if size >= wanted), _PAGE_SIZES[-1])

    def plan_decode(self, rows: Rows) -> Attend:
        pages = rows.paged.page_table[rows.paged.slots]
        return self._attend_with(
            self.library.decode.trtllm_batch_decode_with_kv_cache,
            rows,
            block_tables=pages,
            max_seq_len=pages.shape[1] * rows.page_size,
        )

    def plan_prefill(self, rows: Rows) -> Attend:
        if self.other_prefill:
            return self.other_prefill.plan_prefill(rows)
        return self._attend_with(
            self.library.prefill.trtllm_batch_context_with_kv_cache,
            rows,
            block_tables=rows.paged.page_table[rows.paged.slots],
            max_q_len=rows.max_query_len,
            max_kv_len=max(rows.lengths),
            batch_size=len(rows.lengths),
            cum_seq_lens_q=rows.paged.starts - rows.starts[0],
            cum_seq_lens_kv=torch.nn.functional.pad(rows.paged.lengths.cumsum(0, dtype=torch.int32), (1, 0)),
        )

    def _attend_with(self, kernel: Any, rows: Rows, **planned: Any) -> Attend:
        def attend(
            queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, sinks: Tensor | None = None
        ) -> None:
            kernel(
                *(queries[rows.tokens], (keys, values), self.workspace),
                seq_lens=rows.paged.lengths,
                bmm1_scale=self.shape.scale,
                bmm2_scale=1.0,
                window_left=rows.window - 1 if rows.window else -1,
                out=out[rows.tokens],
                kv_layout="NHD",
                **planned,
            )

        return attend
