"""--dry-run: the memory plan without the weights, for this machine or for a GPU that it doesn't have."""

from msgspec.structs import replace

from minisgl.checkpoint.checkpoint import find_on_disk, read_spec, refuse_drafter
from minisgl.checkpoint.draft_checkpoint import blaming_the_draft, check_tokens, draft_config, matched
from minisgl.checkpoint.weights.loader import fit_to_files
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.core.model_spec import Checkpoint, ModelSpec
from minisgl.distributed.group import Group
from minisgl.models.drafters.config import mtp_spec
from minisgl.worker.memory.plan import MemoryPlan
from minisgl.worker.model_setup import plan_models


def plan_without_loading(config: Config, spec: ModelSpec, checkpoint: Checkpoint | None = None) -> MemoryPlan:
    """Plans for the first rank, and refuses what a start would, as far as the files on disk can tell.

    `checkpoint` is what `find_on_disk` found. Without one, the plan is from the config alone.
    """
    models = [_with_headers(config, spec, checkpoint)]
    if spec.encoder:
        from minisgl.worker.pooling.encoder_worker import plan_encoder  # transformers takes seconds to import

        return plan_encoder(config, *models[0])
    refuse_drafter(spec)
    if config.speculative_algorithm == "mtp":
        models.append(_with_headers(config, mtp_spec(models[0][0]), checkpoint))
    elif of_draft := draft_config(config, checkpoint):
        with blaming_the_draft():
            draft_spec = read_spec(of_draft)
            draft = find_on_disk(of_draft) if checkpoint or not draft_spec.drafter else None
        draft_spec = matched(draft_spec, spec, config.speculative_algorithm)
        with blaming_the_draft():
            models.append(_with_headers(of_draft, draft_spec, draft))
        if checkpoint and draft and not draft_spec.drafter:
            check_tokens(checkpoint, draft)
    return plan_models(config, Group(0, config.tensor_parallel_size), models)[1]


def _with_headers(
    config: Config, spec: ModelSpec, checkpoint: Checkpoint | None
) -> tuple[ModelSpec, WeightFiles | None]:
    """Only the files can say which tensors there are, which are floats, and whether the head is tied."""
    if not checkpoint or config.dummy_weight:
        return spec, None
    checkpoint = replace(checkpoint, spec=spec) if spec.drafter else checkpoint
    files = WeightFiles(checkpoint)
    return fit_to_files(checkpoint.spec, files, Group()), files
