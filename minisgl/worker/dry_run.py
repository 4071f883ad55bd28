"""--dry-run: the memory plan without the weights, for this machine or for a GPU that it doesn't have."""

from minisgl.checkpoint.checkpoint import find_on_disk, read_spec
from minisgl.checkpoint.draft_checkpoint import blaming_the_draft, check_sizes, check_tokens, draft_config
from minisgl.checkpoint.loader import untie_if_different
from minisgl.checkpoint.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.core.model_spec import Checkpoint, ModelSpec
from minisgl.distributed.group import Group
from minisgl.worker.memory import MemoryPlan
from minisgl.worker.model_setup import plan_models


def plan_without_loading(config: Config, spec: ModelSpec, checkpoint: Checkpoint | None = None) -> MemoryPlan:
    """Plans for the first rank, and refuses what a start would, as far as the files on disk can tell.

    `checkpoint` is what `find_on_disk` found. Without one, the plan is from the config alone.
    """
    models = [_with_headers(config, spec, checkpoint)]
    if spec.encoder:
        from minisgl.worker.pooling.encoder_worker import plan_encoder  # transformers takes seconds to import

        return plan_encoder(config, *models[0])
    if of_draft := draft_config(config):
        with blaming_the_draft():
            draft_spec, draft = read_spec(of_draft), find_on_disk(of_draft)
            models.append(_with_headers(of_draft, draft_spec, draft))
        check_sizes(spec, draft_spec)
        if checkpoint and draft:
            check_tokens(checkpoint, draft)
    return plan_models(config, Group(0, config.tensor_parallel_size), models)[1]


def _with_headers(
    config: Config, spec: ModelSpec, checkpoint: Checkpoint | None
) -> tuple[ModelSpec, WeightFiles | None]:
    """Only the files can say which tensors there are, which are floats, and whether the head is tied."""
    if not checkpoint or config.dummy_weight:
        return spec, None
    files = WeightFiles(checkpoint)
    return untie_if_different(checkpoint.spec, files, Group()), files
