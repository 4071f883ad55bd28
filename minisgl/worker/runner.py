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
        decodes, page_size, attends = layout.num_decodes, self.tables.page_size, []
        if decodes:
            attends.append(self.decode.plan_decode(layout.part(rows, 0, decodes, page_size)))
        if decodes < len(layout.slots):
            attends.append(
                self.prefill.plan_prefill(layout.part(rows, decodes, len(layout.slots), page_size))
            )
        return attends

    def forward(self, tokens: Tensor, rows: PagedRows, attends: list[Attend]) -> Tensor:
        token_ids, positions, cells = gather_inputs(tokens, self.tables.newest, rows, self.tables.page_size)
        return self.model(Batch(token_ids, positions, cells, attends))
