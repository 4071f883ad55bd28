"""--dry-run: the memory plan from a config alone, for this machine or for a GPU that it doesn't have."""

from minisgl.config import Config
from minisgl.core.model_spec import ModelSpec
from minisgl.distributed.group import Group
from minisgl.models.checkpoint import read_spec
from minisgl.models.draft_checkpoint import blaming_the_draft, check_sizes, draft_config
from minisgl.worker.decisions import decide
from minisgl.worker.memory import MemoryPlan


def plan_without_loading(config: Config, spec: ModelSpec) -> MemoryPlan:
    """For the first rank."""
    specs = [spec]
    if of_draft := draft_config(config):
        with blaming_the_draft():
            draft = read_spec(of_draft)
        check_sizes(spec, draft)
        specs.append(draft)
    return decide(config, Group(0, config.tensor_parallel_size), [(one, None) for one in specs])[1]
