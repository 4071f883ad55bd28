"""The properties of a GPU from which the kernels choose their tile sizes and launch options."""

import functools
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    multiprocessors: int
    supports_pdl: bool  # programmatic dependent launch: see pdl_triton.py
    has_large_tiles: bool  # Hopper's 227 KB of shared memory per program, where Ada has 99
    has_fp8: bool = True  # from Ada on; Ampere reads FP8 as bytes: see gemm/fp8/widen_triton.py


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        # For Triton's interpreter: few multiprocessors, so that it is quick and still splits the work.
        return Card(4, False, True)
    found: Any = torch.cuda.get_device_properties(device)
    return describe(
        found.multi_processor_count, 10 * found.major + found.minor, found.shared_memory_per_block_optin
    )


def describe(multiprocessors: int, capability: int, shared_bytes: int) -> Card:
    """Describe a GPU by its compute capability, such as 89 for 8.9, and a program's shared memory."""
    return Card(multiprocessors, capability >= 90, shared_bytes > 200_000, capability >= 89)
