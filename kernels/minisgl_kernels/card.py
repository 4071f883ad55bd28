"""What the kernels' tilings need to know of a GPU."""

import functools
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    multiprocessors: int
    starts_early: bool  # see early_start_triton.py
    has_large_tiles: bool  # Hopper's 227 KB of shared memory for a program, where Ada has 99


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(
            4, False, True
        )  # for Triton's interpreter: small, so that it is quick and still splits work
    found: Any = torch.cuda.get_device_properties(device)
    return Card(found.multi_processor_count, found.major >= 9, found.shared_memory_per_block_optin > 200_000)
