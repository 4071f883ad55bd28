"""Programmatic dependent launch (PDL): from Hopper on, a kernel may start while the previous one still runs.

Each program of such a kernel must call `wait_for_inputs` before it reads an activation, writes anything or
returns. Until then it can fetch weights and the step's metadata, which hides much of a short kernel's
latency.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


@triton.jit
def wait_for_inputs() -> None:
    """Wait until the previous kernel has finished, then allow the next one to launch."""
    if cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def launch_next() -> None:
    """Allow the next kernel to launch at once. It must then read nothing but weights before it waits."""
    if cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Start loading the 128-byte cache lines at these addresses into L2."""
    if cuda_capability_geq(9, 0):
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, is_pure=False, pack=1
        )
