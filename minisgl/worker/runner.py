"""The forward pass of one step, from its rows to their hidden states."""

from torch import Tensor

from minisgl.attention.backend import Attend, AttentionBackend
from minisgl.layers.batch import Batch
from minisgl.models.decoder import Decoder
from minisgl.worker.slots import SlotTables, StepLayout
from minisgl_kernels.rows import PagedRows, gather_inputs


class Runner:
    def __init__(
        self, model: Decoder, tables: SlotTables, prefill: AttentionBackend, decode: AttentionBackend
    ) -> None:
        self.model = model
        self.tables = tables
        self.prefill = prefill
        self.decode = decode

    def plan_attention(self, layout: StepLayout, rows: PagedRows) -> list[Attend]:
        """The host's share, which a CUDA graph can't capture."""
        attends = []
        if layout.num_decodes:
            attends.append(self.decode.plan_decode(layout.part(rows, 0, layout.num_decodes)))
        if layout.num_decodes < len(layout.slots):
            attends.append(
                self.prefill.plan_prefill(layout.part(rows, layout.num_decodes, len(layout.slots)))
            )
        return attends

    def forward(self, tokens: Tensor, rows: PagedRows, attends: list[Attend]) -> Tensor:
        token_ids, positions, cells = gather_inputs(tokens, self.tables.newest, rows, self.tables.page_size)
        return self.model(Batch(token_ids, positions, cells, attends))
