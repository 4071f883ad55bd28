"""The Ray driver process: starts the ranks, relays messages between them and the scheduler, and exits if one
dies.

It is a separate process for two reasons. Ray takes over its driver's signals and process group. And Ray ends
a dead driver's actors, so killing this process is all it takes to restart the ranks or clean up after a
crash.
"""

import dataclasses
import logging
import threading
from typing import Any

import ray
from msgspec.structs import replace
from ray.exceptions import RayError, RayTaskError

from minisgl.checkpoint.identity import check_unchanged
from minisgl.child import ChildArgs, run_as_child
from minisgl.cluster.actor import Rank, RankLocation
from minisgl.cluster.connection import connect
from minisgl.cluster.placement import choose_device_kind, place
from minisgl.core import EngineError, StartupError
from minisgl.core.errors import one_line
from minisgl.transport import KeyPair, Network, relay

logger = logging.getLogger("minisgl.cluster")  # __name__ is __main__ here


def main(args: ChildArgs) -> None:
    folder = args.socket_folder
    variables = connect(args.config.tensor_parallel_size, folder)
    config = dataclasses.replace(args.config, device=choose_device_kind(args.config))
    network = Network(ray.util.get_node_ip_address(), KeyPair.make())
    actors = place(Rank, config)
    locations: list[RankLocation] = _results(
        [
            actor.prepare.remote(replace(args, role="worker", index=rank, config=config), network.keys)
            for rank, actor in enumerate(actors)
        ]
    )
    # Modification times can be compared only on this node. Do it last, to catch any change up to now.
    for checkpoint in filter(None, (args.checkpoint, args.checkpoint.draft)):
        check_unchanged(checkpoint)
    for rank, location in enumerate(locations):
        logger.info("Rank %d is process %d on %s", rank, location.pid, location.host)
        network.addresses[f"worker-{rank}"] = location.inbox
    network.addresses["results"] = network.listen("results")

    for route in (("worker-0", folder, network), ("results", network, folder)):
        threading.Thread(target=relay, args=route, daemon=True).start()
    _results([actor.run.remote(locations, network.addresses, variables) for actor in actors])


def _results(calls: list[Any]) -> list[Any]:
    """Wait for one remote call per rank and return their results, or raise the first failure."""
    pending = calls
    while pending:
        (call,), pending = ray.wait(pending)
        try:
            ray.get(call)
        except RayError as error:
            raise _explained(error, calls.index(call)) from None
    return ray.get(calls)


def _explained(error: RayError, rank: int) -> StartupError | EngineError:
    """Turn Ray's error into ours: the rank's own, if it raised one, and otherwise one that names the rank."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, StartupError | EngineError):
        return cause
    logger.error("%s", error)  # the remote traceback, or all that Ray knows of the death
    return EngineError(f"the worker of rank {rank} died: {type(cause).__name__}: {one_line(cause)}")


if __name__ == "__main__":
    run_as_child(main)
