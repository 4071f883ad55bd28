"""Runs a function on every rank of a real group."""

import os
import tempfile

import torch

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.distributed.rendezvous import join_group
from minisgl.worker.runtime import choose_device


def on_ranks(config, function, *arguments):
    """Each rank's result of `function(config, *arguments, group)`."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (config, folder, function, arguments), config.tensor_parallel_size)
        return [torch.load(f"{folder}/{rank}.pt") for rank in range(config.tensor_parallel_size)]


def _rank(rank, config, folder, function, arguments):
    torch.set_num_threads(1)
    device = choose_device(config, open_checkpoint(config).spec, rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    group = join_group(config, rank, device, folder)
    torch.save(function(config, *arguments, group), f"{folder}/{rank}.pt")
    group.all_reduce_min(0)
    os._exit(0)  # as a worker ends; NCCL's orderly shutdown would wait for the graphs to be destroyed


def check_collectives(config, device, group):
    """From 4 bytes to 4 MB. Returns how many were checked."""
    sizes = [(rows, columns) for rows in (1, 2, 3) for columns in (1, 3, 301)] + [(1025, 1023)]
    for rows, columns in sizes:
        parts = [torch.arange(rows * columns).view(rows, -1).float() + rank for rank in range(group.size)]
        assert torch.equal(group.all_reduce(parts[group.rank].clone().to(device)).cpu(), sum(parts))
        assert torch.equal(group.all_gather_columns(parts[group.rank].to(device)).cpu(), torch.cat(parts, 1))
    assert group.all_reduce_min(10 - group.rank) == 11 - group.size
    return len(sizes)
