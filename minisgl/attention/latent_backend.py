"""Sparse latent attention's `MixerBackend`. Its kernels treat every token alike, so one call does a step."""

from torch import Tensor

from minisgl.attention.backend import LatentShape, MixerBackend, Plan, Rows
from minisgl_kernels.latent.indexer import SCRATCH_SCORES
from minisgl_kernels.latent.sparse import LatentCache
from minisgl_kernels.selection import Kernels


class LatentPlan:
    """One step's sparse attention. The keys that a layer's indexer chooses also serve the layers after it."""

    chosen: Tensor  # [tokens, top_k]: the KV indices that each token attends to

    def __init__(self, rows: Rows, kernels: Kernels) -> None:
        self.rows, self.kernels = rows.paged, kernels
        # A graph is replayed with other rows, which may fill the page table.
        self.max_len = rows.paged.page_table.shape[1] * rows.page_size if rows.in_graph else max(rows.lengths)

    def choose_keys(
        self, queries: Tensor, head_weights: Tensor, keys: Tensor, positions: Tensor, top_k: int
    ) -> None:
        self.chosen = self.kernels.choose_keys(
            queries, head_weights, keys, self.rows, positions, top_k, self.max_len
        )

    def __call__(
        self, queries: Tensor, rotary_queries: Tensor, cache: LatentCache, positions: Tensor, scale: float
    ) -> Tensor:
        """Runs one layer's attention. `queries` and the result are [heads, tokens, kv_rank]."""
        return self.kernels.latent_attention(queries, rotary_queries, cache, self.chosen, positions, scale)


class LatentKernels(MixerBackend[Plan]):
    """Only our own kernels read a latent cache: Triton's on a GPU, and PyTorch's on a CPU."""

    def __init__(self, shape: LatentShape, page_size: int) -> None:
        self.on_cpu, self.page_size = shape.device.type == "cpu", page_size
        self.kernels, self.library = shape.kernels, "torch" if self.on_cpu else "triton"
        self.name = f"{self.library},{self.library}"
        self.works_in_graphs = self.plans_on_device = not self.on_cpu


class LatentBackend(LatentKernels[LatentPlan]):
    def plan(self, rows: Rows, num_decodes: int, num_prefills: int) -> LatentPlan:
        return LatentPlan(rows, self.kernels)

    def scratch_tokens(self, context: int) -> int:
        return context if self.on_cpu else 0

    def workspace_bytes(self, context: int) -> int:
        return 4 * max(SCRATCH_SCORES, context)  # the indexer's scores
