"""The worker process's main loop: receive step plans, run them, and send back their results.

With tensor parallelism, rank 0 forwards each message to the other ranks, and only it sends results.
"""

import gc
import logging
import os
import time

import torch

from minisgl.child import ChildArgs, run_as_child
from minisgl.core.changes import WorkerChange
from minisgl.core.plan import Marker, Masks, StepPlan, WorkersReady
from minisgl.distributed.collectives import PeerError
from minisgl.distributed.group import Group
from minisgl.distributed.rendezvous import TcpRendezvous, join_group
from minisgl.transport import Inbox, Network, Outbox
from minisgl.worker.runtime import choose_device
from minisgl.worker.selection import make_worker

_PEER_FAILURE_WAIT_SECONDS = 5


def main(args: ChildArgs) -> None:
    folder = args.socket_folder
    run_rank(args, folder, folder, args.config.tensor_parallel_size)


def run_rank(args: ChildArgs, place: str | Network, rendezvous: str | TcpRendezvous, ranks_here: int) -> None:
    """Join the process group, load the model, and run steps until killed.

    `place` carries the messages: a folder of Unix sockets, or TCP between machines. `rendezvous` is where
    the ranks find each other. `ranks_here` is the number of ranks that share this machine's cores.
    """
    config, rank = args.config, args.index
    if rank:
        logging.getLogger("minisgl").setLevel(logging.ERROR)
    if ranks_here > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks_here))
    try:
        device = choose_device(config, args.checkpoint.spec, rank)
        group = join_group(config, rank, device, rendezvous)
        _serve(args, group, place)
    except PeerError:
        # Another rank failed. Wait, so that the parent sees that one die first and reports its error.
        time.sleep(_PEER_FAILURE_WAIT_SECONDS)
        raise


def _serve(args: ChildArgs, group: Group, place: str | Network) -> None:
    worker = make_worker(args.config, args.checkpoint, group)
    leads = worker.group.rank == 0
    inbox = Inbox(place, f"worker-{worker.group.rank}", StepPlan | Masks | Marker | WorkerChange)
    others = [Outbox(place, f"worker-{rank}") for rank in range(1, worker.group.size) if leads]
    report = Outbox(place, "results").send if leads else lambda _: None
    gc.freeze()  # a garbage collection that walked all of torch's objects would stall a step
    report(WorkersReady(worker.capacity, worker.memory.parts, worker.chosen_flags))
    while True:
        # While the device is busy this spins, because either a plan or a result may come first.
        if worker.in_flight.has_result():
            report(worker.collect())
        elif not worker.is_busy() or inbox.poll():
            message = inbox.receive()
            for other in others:
                other.send(message)
            if isinstance(message, Marker):
                worker.drain()
                report(message)
            elif isinstance(message, Masks):
                worker.submit_masks(message)
            elif isinstance(message, StepPlan):
                worker.submit(message)
            else:
                report(worker.apply(message))


if __name__ == "__main__":
    run_as_child(main)
