"""The two ways to start the ranks.

Either gives children that read plans from "worker-0" in the folder and answer to "results". A child dies when
a rank does, and killing the children ends the ranks.
"""

import dataclasses
import importlib.util
from collections.abc import Iterator

from minisgl.child import Child, ChildArgs
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.model_spec import Checkpoint


def launch_here(config: Config, checkpoint: Checkpoint, folder: str, lead_groups: bool) -> Iterator[Child]:
    for rank in range(config.tensor_parallel_size):
        yield Child(
            "minisgl.worker.process", ChildArgs("worker", rank, config, checkpoint, folder, lead_groups)
        )


def launch_on_ray(config: Config, checkpoint: Checkpoint, folder: str) -> Child:
    """One child stands for all ranks. It leads a process group, so that a local cluster ends with it."""
    if not importlib.util.find_spec("ray"):
        raise StartupError("--executor ray needs Ray: run pip install 'ray>=2.61' psutil")
    config = dataclasses.replace(config, api_key=None)  # Ray would carry it to every node, unencrypted
    return Child("minisgl.cluster.driver", ChildArgs("ray", 0, config, checkpoint, folder))
