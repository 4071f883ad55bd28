"""One tensor-parallel rank as a Ray actor. The driver calls `prepare`, then `run`, which never returns."""

import os
import socket
from typing import NamedTuple

import psutil
import ray
from msgspec.structs import replace

from minisgl.checkpoint.identity import identify
from minisgl.child import ChildArgs
from minisgl.console import start_logging
from minisgl.core import StartupError
from minisgl.core.model_spec import Checkpoint
from minisgl.transport import KeyPair, Network


class RankLocation(NamedTuple):
    """Where a rank runs, and how to reach it."""

    host: str
    pid: int
    gpu: str  # as CUDA_VISIBLE_DEVICES names it; empty on a CPU
    inbox: str  # its TCP address
    store_port: int  # of the rendezvous TCPStore on rank 0, and 0 on other ranks


class Rank:
    def prepare(self, args: ChildArgs, keys: KeyPair) -> RankLocation:
        """Check this node's model files and open the rank's ports, so that errors come before the slow
        loading.
        """
        host = ray.util.get_node_ip_address()
        checkpoint = on_this_node(args.checkpoint, "--model-path", host)
        args = replace(args, checkpoint=checkpoint)
        self.args, self.interface, self.network = args, _interface_of(host), Network(host, keys)
        self.listener, store_port = None, 0
        if args.index == 0 and args.is_one_of_ranks:
            listener = socket.create_server(
                (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
            store_port, self.listener = listener.getsockname()[1], listener.detach()
        gpu = ",".join(map(str, ray.get_gpu_ids()))
        return RankLocation(host, os.getpid(), gpu, self.network.listen(f"worker-{args.index}"), store_port)

    def run(
        self, locations: list[RankLocation], addresses: dict[str, str], variables: dict[str, str]
    ) -> None:
        """Run the worker loop. `addresses` maps inbox names to TCP addresses; `variables` go into the
        environment.
        """
        # Ray sets this to the actor's one CPU. Torch reads it on import, so torch is imported only below.
        os.environ.pop("OMP_NUM_THREADS", None)
        os.environ.update(variables)
        location = locations[self.args.index]
        if location.gpu:
            take_gpu(location, locations)
        from minisgl.distributed.rendezvous import TcpRendezvous
        from minisgl.worker.process import run_rank

        start_logging(self.args.config.log_level)
        self.network.addresses = addresses
        rendezvous = TcpRendezvous(locations[0].host, locations[0].store_port, self.interface, self.listener)
        run_rank(self.args, self.network, rendezvous, sum(other.host == location.host for other in locations))


def take_gpu(location: RankLocation, locations: list[RankLocation]) -> None:
    """Make the GPUs of all ranks on this node visible and select this rank's, as for ranks without Ray.

    Ray shows an actor either only its own GPU, which hides the peers from NCCL, or on some clusters all GPUs,
    with none selected.
    """
    gpus = [other.gpu for other in locations if other.host == location.host]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    import torch

    if torch.cuda.is_available():  # else `choose_device` says what is wrong
        torch.cuda.set_device(gpus.index(location.gpu))


def on_this_node(checkpoint: Checkpoint, flag: str, host: str) -> Checkpoint:
    """Check that this node has the same weight files as the server.

    Returns the checkpoint with the identities of this node's copies, whose modification times may differ.
    """
    for name in checkpoint.identities:
        if not os.access(path := os.path.join(checkpoint.folder, name), os.R_OK):
            raise StartupError(f"{flag}: the node {host} lacks {path}; every node needs it at that path")
    copies = identify(checkpoint.folder, checkpoint.identities)
    for name, original in checkpoint.identities.items():
        if (copies[name].size, copies[name].digest) != (original.size, original.digest):
            path = os.path.join(checkpoint.folder, name)
            raise StartupError(f"{flag}: {path} on the node {host} is not the file that minisgl started with")
    draft = checkpoint.draft and on_this_node(checkpoint.draft, "--speculative-draft-model-path", host)
    return replace(checkpoint, identities=copies, draft=draft)


def _interface_of(host: str) -> str:
    """Return the name of the network interface with this address. Gloo and NCCL take only names."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            return name
    raise StartupError(f"Ray knows a node as {host}, but none of its network interfaces has that address")
