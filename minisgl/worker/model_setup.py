"""Chooses each model's device, dtype, backends and cache groups, and plans memory, before any loading."""

import dataclasses
from typing import Any, NamedTuple

import torch

from minisgl.attention.backend import MixerBackend
from minisgl.attention.selection import choose_mixer_backends
from minisgl.checkpoint.weights.loader import check_weights, report_widened
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.model_spec import ModelSpec
from minisgl.distributed.group import Group
from minisgl.layers.weights import Runtime
from minisgl.models.decoder import Model
from minisgl.models.selection import build_model
from minisgl.worker.memory.kv_layout import KVLayout
from minisgl.worker.memory.plan import MemoryPlan, max_draft_tokens, measure_budget, plan_memory
from minisgl.worker.runtime import choose_runtime


class ModelSetup(NamedTuple):
    """All that is decided about a model before it is built."""

    spec: ModelSpec
    files: WeightFiles | None  # none with dummy weights
    runtime: Runtime
    backends: list[MixerBackend[Any]]  # for each cache group; groups of one shape have the same
    kv: KVLayout

    @property
    def backend_name(self) -> str:
        return " and ".join(dict.fromkeys(backend.name for backend in self.backends))


def plan_models(
    config: Config, group: Group, models: list[tuple[ModelSpec, WeightFiles | None]]
) -> tuple[list[ModelSetup], MemoryPlan]:
    """Plans the model, and its draft if one follows. Whatever can be refused is refused here."""
    if config.gpu_memory_gib:  # the library backends would ask the card itself
        config = dataclasses.replace(config, attention_backend="triton")
    setups: list[ModelSetup] = []
    weightless: list[Model] = []
    for spec, files in models:
        if setups:  # draft tokens are verified, so the drafter's bits don't matter
            config = dataclasses.replace(config, deterministic=False, attention_backend="auto")
        if spec.drafter:  # it reads the model's states
            config = dataclasses.replace(config, dtype=str(setups[0].runtime.dtype).removeprefix("torch."))
        runtime = choose_runtime(config, spec, group, files)
        if runtime.device.type == "cuda":
            torch.cuda.set_device(runtime.device)
        if setups and not spec.drafter:  # a draft model is whole on every rank
            runtime = dataclasses.replace(runtime, group=Group())
        on_meta = dataclasses.replace(runtime, device=torch.device("meta"))
        weightless.append(build_model(spec, on_meta, *weightless))
        if files:
            _check_weights(weightless[-1], files)
        if spec.quantisation and not group.rank:
            report_widened(weightless[-1], runtime)
        mixers, max_rows = weightless[-1].mixers, config.max_running_requests + max_draft_tokens(config)
        if setups and any(mixer.state_layout for mixer in mixers):
            raise StartupError("--speculative-draft-model-path can't be a hybrid model; see mtp, or ngram")
        shapes = [mixer.backend_shape(runtime.device, max_rows) for mixer in mixers]
        kv = KVLayout(mixers, shapes, one_table=len(models) > 1)
        of_groups = [shape for one in kv.groups if (shape := shapes[one.layers[0]])]
        setups.append(ModelSetup(spec, files, runtime, choose_mixer_backends(config, of_groups), kv))
    runtime, backends = setups[0].runtime, [setup.backends for setup in setups]
    budget, layouts, images = measure_budget(config, runtime), [setup.kv for setup in setups], None
    if setups[0].spec.vision:
        from minisgl.worker.images import ImagePlan  # transformers' models take seconds to import

        images = ImagePlan(setups[0].spec, runtime, setups[0].files)
    return setups, plan_memory(config, runtime, backends, budget, weightless, layouts, images)


def _check_weights(model: Model, files: WeightFiles) -> None:
    try:
        check_weights(model, files)
    except StartupError as error:
        if not (drafter := model.spec.drafter):
            raise
        raise StartupError(f"--speculative-algorithm {drafter.kind.removeprefix('qwen_')}: {error}") from None
