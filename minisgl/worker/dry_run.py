"""All that a start decides before it loads a weight. --dry-run stops there."""

import dataclasses
from typing import NamedTuple

import torch

from minisgl.attention.selection import Backends, choose_backends
from minisgl.config import Config
from minisgl.core.model_spec import ModelSpec
from minisgl.distributed.group import Group
from minisgl.layers.attention import attention_shape
from minisgl.layers.weights import Placement
from minisgl.models.decoder import Decoder
from minisgl.models.loader import check_weights
from minisgl.models.weight_files import WeightFiles
from minisgl.worker.device import choose_placement
from minisgl.worker.memory import MemoryPlan, measure_budget, plan_memory


class Decisions(NamedTuple):
    placement: Placement
    backends: Backends
    memory: MemoryPlan


def decide(config: Config, spec: ModelSpec, group: Group, files: WeightFiles | None) -> Decisions:
    """Everything that can be refused is refused here, before the slow part."""
    placement = choose_placement(config, spec, group, files)
    if placement.device.type == "cuda":
        torch.cuda.set_device(placement.device)
    weightless = Decoder(spec, dataclasses.replace(placement, device=torch.device("meta")))
    if files:
        check_weights(weightless, files, spec.quantisation)
    if config.gpu_memory_gib:  # the library backends would ask the card itself
        config = dataclasses.replace(config, attention_backend="triton")
    backends = choose_backends(config, attention_shape(spec, placement, config.max_running_requests))
    budget = measure_budget(config, placement)
    return Decisions(placement, backends, plan_memory(config, spec, weightless, placement, backends, budget))


def plan_without_loading(config: Config, spec: ModelSpec) -> MemoryPlan:
    """For the first rank."""
    return decide(config, spec, Group(0, config.tensor_parallel_size), None).memory
