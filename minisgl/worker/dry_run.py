"""--dry-run: the memory plan without the weights, for this machine or for a GPU that it doesn't have."""

from minisgl.config import Config
from minisgl.core.model_spec import ModelSpec
from minisgl.distributed.group import Group
from minisgl.models.checkpoint import find_on_disk, read_spec
from minisgl.models.draft_checkpoint import blaming_the_draft, check_sizes, draft_config
from minisgl.models.weight_files import WeightFiles
from minisgl.worker.decisions import decide
from minisgl.worker.memory import MemoryPlan


def plan_without_loading(config: Config, spec: ModelSpec) -> MemoryPlan:
    """For the first rank."""
    models = [_with_headers(config, spec)]
    if of_draft := draft_config(config):
        with blaming_the_draft():
            draft = read_spec(of_draft)
            models.append(_with_headers(of_draft, draft))
        check_sizes(spec, draft)
    return decide(config, Group(0, config.tensor_parallel_size), models)[1]


def _with_headers(config: Config, spec: ModelSpec) -> tuple[ModelSpec, WeightFiles | None]:
    """Only the files can say which matrices of a quantised checkpoint are floats all the same."""
    if spec.quantisation and not config.dummy_weight and (checkpoint := find_on_disk(config)):
        return checkpoint.spec, WeightFiles(checkpoint)
    return spec, None
