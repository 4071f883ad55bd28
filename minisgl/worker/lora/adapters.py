"""Holds every loaded adapter on the host, and those that run on the device."""

import itertools
from collections import OrderedDict, defaultdict

import torch

from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.changes import Adapter
from minisgl.core.plan import Capacity, StepPlan
from minisgl.layers.linear import Linear
from minisgl.layers.weights import Runtime
from minisgl.models.decoder import Decoder, Model
from minisgl.worker.lora.linear import Factors, LoraGemm
from minisgl.worker.lora.peft_tensors import read_factors
from minisgl.worker.transfer import stage
from minisgl_kernels.gemm.lora import TILE_TOKENS


class Adapters:
    def __init__(self, model: Model, runtime: Runtime, config: Config, capacity: Capacity) -> None:
        """Replaces the GEMM of each linear layer in the model's blocks. They may be on the meta device."""
        assert isinstance(model, Decoder)
        if model.spec.stored_name("self_attn.q_proj") != "self_attn.q_proj":  # and its rows are permuted
            raise StartupError("--enable-lora needs the Hugging Face weights, not the consolidated ones")
        count, self.max_rank, self.max_tokens = (
            config.max_loras,
            config.max_lora_rank,
            capacity.max_step_tokens,
        )
        shape = self.max_tokens // TILE_TOKENS + count, 1 + TILE_TOKENS
        self.tiles = torch.full(shape, -1, dtype=torch.int32, device=runtime.device)  # see `add_lora`
        self.gemms = []
        for layer in model.blocks.modules():
            if isinstance(layer, Linear):
                layer.gemm = gemm = LoraGemm(layer, runtime, count, self.max_rank, self.tiles)
                self.gemms.append(gemm)
        model.runs_all_tokens = True  # `tiles` counts the step's tokens, in the last layer too
        self.loaded: dict[str, list[Factors]] = {}  # by digest, an entry for each of `gemms`
        self._resident = OrderedDict[str, int]()  # each one's index on the device, least recently used first
        self._of_slot: dict[int, str] = {}
        self._count, self._num_tiles = count, 0

    @property
    def nbytes(self) -> int:
        """For the memory plan."""
        scratch = max(gemm.scratch_bytes for gemm in self.gemms) * len(self.tiles) * TILE_TOKENS
        return scratch + sum(gemm.a.nbytes + gemm.b.nbytes for gemm in self.gemms)

    def read(self, adapter: Adapter) -> list[Factors]:
        """Returns this rank's shard, for `loaded`. Raises StartupError if it doesn't fit the model."""
        shapes = {module: shape for gemm in self.gemms for module, shape in gemm.shapes.items()}
        factors = read_factors(adapter, shapes, self.max_rank)
        return [gemm.shard(factors) for gemm in self.gemms]

    def prepare(self, plan: StepPlan) -> None:
        """Brings the step's adapters to the device, and tells the kernels which tokens have which."""
        self._of_slot |= {join.slot: join.adapter for join in plan.joins}
        tokens, edges = defaultdict[str, list[int]](list), itertools.accumulate(plan.counts, initial=0)
        for slot, row in zip(plan.slots, itertools.pairwise(edges), strict=True):
            if digest := self._of_slot.get(slot):
                tokens[digest] += range(*row)
        for digest in tokens.keys() & self._resident.keys():
            self._resident.move_to_end(digest)
        tiles = []
        for digest, own in tokens.items():
            index, padded = self._index_of(digest), own + [-1] * (-len(own) % TILE_TOKENS)
            tiles += [
                [index, *padded[first : first + TILE_TOKENS]] for first in range(0, len(own), TILE_TOKENS)
            ]
        num_stale, self._num_tiles = self._num_tiles - len(tiles), len(tiles)
        if tiles := tiles + [[-1] * (1 + TILE_TOKENS)] * num_stale:
            entries = stage([*itertools.chain.from_iterable(tiles)], self.tiles.device)
            self.tiles.view(-1)[: len(entries)].copy_(entries, non_blocking=True)

    def _index_of(self, digest: str) -> int:
        if digest not in self._resident:
            is_full = len(self._resident) == self._count
            index = self._resident.popitem(last=False)[1] if is_full else len(self._resident)
            for gemm, (a, b) in zip(self.gemms, self.loaded[digest], strict=True):
                gemm.a[index].copy_(a, non_blocking=True)
                gemm.b[index].copy_(b, non_blocking=True)
            self._resident[digest] = index
        return self._resident[digest]
