"""A place in the cluster for each rank, or the reason why there is none."""

from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from minisgl.config import Config
from minisgl.core import StartupError

_PLACEMENT_SECONDS = 15  # enough for Ray to take back what a killed group held


def choose_device_kind(config: Config) -> str:
    """For all ranks, since their nodes may differ."""
    if config.device != "auto":
        return config.device
    return "cuda" if ray.cluster_resources().get("GPU") else "cpu"


def place(actor_class: type, config: Config) -> list[Any]:
    """An actor for each rank, on as few nodes as will hold them."""
    ranks, gpus = config.tensor_parallel_size, int(config.device == "cuda")
    bundle = {"GPU": 1.0, "CPU": 1.0} if gpus else {"CPU": 1.0}
    for kind in bundle:
        if (count := ray.cluster_resources().get(kind, 0)) < ranks:
            raise StartupError(
                f"--tensor-parallel-size {ranks} needs a {kind} for each rank, "
                f"and the Ray cluster has {count:g}"
            )
    group = ray.util.placement_group([bundle] * ranks, strategy="PACK")
    if not group.wait(_PLACEMENT_SECONDS):
        raise StartupError(
            f"the Ray cluster had no free {' and '.join(bundle)} for every rank "
            f"within {_PLACEMENT_SECONDS} s; `ray status` shows what is in use"
        )
    remote: Any = ray.remote(num_cpus=1, num_gpus=gpus)(actor_class)
    return [
        remote.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank)).remote()
        for rank in range(ranks)
    ]
