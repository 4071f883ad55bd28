"""What the Triton kernels share about the card, and about starting early.

From Hopper on, a kernel may start while the one before it still runs (programmatic dependent launch). Each
of its programs must then call `wait_for_inputs` before it reads an activation, writes anything or leaves.
Until then it can fetch weights and the step's tables, which hides much of a short kernel's latency.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


class Card(NamedTuple):
    multiprocessors: int
    starts_early: bool
    shared_bytes: int  # the most that one program can have


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(2, False, 0)  # for Triton's interpreter: small, so that it is quick and still splits work
    found: Any = torch.cuda.get_device_properties(device)
    return Card(found.multi_processor_count, found.major >= 9, found.shared_memory_per_block_optin)


@triton.jit
def wait_for_inputs() -> None:
    if cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Start to bring the 128-byte lines at these addresses into the L2 cache."""
    if cuda_capability_geq(9, 0):
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, is_pure=False, pack=1
        )
