"""How a worker process finds the other ranks: through a file in a private folder, or at a TCP address."""

import os
import socket
import threading
from concurrent.futures import Future
from typing import NamedTuple

import torch
import torch.distributed as dist

from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.distributed.collectives import TorchCollectives
from minisgl.distributed.group import Group
from minisgl.distributed.nccl import NcclCollectives

RENDEZVOUS_SECONDS = 180


class TcpRendezvous(NamedTuple):
    """For ranks on several machines: where rank 0 keeps the store."""

    host: str
    port: int
    interface: str  # this machine's, towards the others
    listener: int | None  # rank 0's socket on that port; torch's own would listen on every interface


def join_group(
    config: Config,
    rank: int,
    device: torch.device,
    rendezvous: str | TcpRendezvous,
    seconds: float = RENDEZVOUS_SECONDS,
) -> Group:
    """Connect to the other ranks. Call it once in a process: it sets the environment and torch's group."""
    if config.tensor_parallel_size == 1:
        return Group()
    joined: Future[Group] = Future()

    def join() -> None:
        try:
            joined.set_result(_connect(config, rank, device, rendezvous))
        except Exception as error:
            joined.set_exception(error)

    # NCCL has no time limit of its own, so the wait is on a thread that we can leave behind.
    threading.Thread(target=join, daemon=True).start()
    try:
        return joined.result(seconds)
    except TimeoutError:
        raise StartupError(
            f"rank {rank} did not reach the other ranks within {seconds:g} s; "
            "on GPUs, NCCL_DEBUG=INFO shows how far it got"
        ) from None


def _connect(config: Config, rank: int, device: torch.device, rendezvous: str | TcpRendezvous) -> Group:
    size, on_gpu = config.tensor_parallel_size, device.type == "cuda"
    store: dist.Store
    if isinstance(rendezvous, TcpRendezvous):
        interface = rendezvous.interface
        store = dist.TCPStore(
            rendezvous.host, rendezvous.port, size, rank == 0, master_listen_fd=rendezvous.listener
        )
    else:
        interface = socket.if_indextoname(1)  # loopback
        store = dist.FileStore(os.path.join(rendezvous, "ranks"), size)
    # Without the "=", NCCL takes the name for a prefix. Its diagnostics service would listen on a fixed port.
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=f"={interface}", NCCL_RAS_ENABLE="0")
    if on_gpu:
        torch.cuda.set_device(device)
        if len(set(config.gpus)) < size:
            os.environ["NCCL_HOSTID"] = f"minisgl-{rank}"  # NCCL allows one rank for each card of a host

    backend = "cpu:gloo,cuda:nccl" if on_gpu and config.disable_pynccl else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    direct = on_gpu and not config.disable_pynccl
    group = Group(rank, size, NcclCollectives(store, rank, size) if direct else TorchCollectives())
    # NCCL connects and allocates on first use, which must come before the free memory is measured.
    group.all_gather_columns(group.all_reduce(torch.zeros(256, 1024, device=device))).cpu()
    return group
