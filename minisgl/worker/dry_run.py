"""The memory plan from a config alone, for this machine or for a GPU that it doesn't have."""

import dataclasses

import torch

from minisgl.attention.selection import Backends, choose_backends, wanted_page_size
from minisgl.attention.triton_backend import TritonBackend
from minisgl.config import Config
from minisgl.core.model_spec import ModelSpec
from minisgl.distributed.group import Group
from minisgl.layers.attention import attention_shape
from minisgl.layers.weights import Placement
from minisgl.models.decoder import Decoder
from minisgl.worker.device import choose_dtype, choose_placement
from minisgl.worker.memory import GIB, Budget, MemoryPlan, measure_budget, plan_memory

_CONTEXT_BYTES = GIB * 6 // 10  # what CUDA takes of a card before we can measure


def plan_without_loading(config: Config, spec: ModelSpec) -> MemoryPlan:
    """For the first rank. Another card is taken to be an idle one with bfloat16, running our own kernels."""
    group, meta = Group(0, config.tensor_parallel_size), torch.device("meta")
    if config.gpu_memory_gib:
        placement = Placement(meta, choose_dtype(config, spec, on_gpu=True, has_bfloat16=True), group)
        triton = TritonBackend(attention_shape(spec, placement, config.max_running_requests))
        backends = Backends(triton, triton, wanted_page_size(config))
        budget = Budget(max(1, int(config.gpu_memory_gib * GIB) - _CONTEXT_BYTES), on_gpu=True)
    else:
        placement = choose_placement(config, spec, group)
        backends = choose_backends(config, attention_shape(spec, placement, config.max_running_requests))
        budget = measure_budget(config, placement)
    weightless = Decoder(spec, dataclasses.replace(placement, device=meta))
    return plan_memory(config, spec, weightless, placement, backends, budget)
