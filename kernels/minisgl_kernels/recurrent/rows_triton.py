"""How a Triton program reads `StateRows`. A row saves its state at its stops: its snapshots and its end."""

import triton
import triton.language as tl

from minisgl_kernels.recurrent.rows import StateRows

# Counts and the alignment of these slices vary from step to step, and must not trigger a recompile.
ROW_ARGUMENTS = (*StateRows._fields, "num_rows")
_NORMAL = tl.constexpr("")  # the caches' usual eviction policy


@triton.jit
def load_past(addresses: tl.tensor, position: tl.tensor, EVICTION: tl.constexpr = _NORMAL) -> tl.tensor:
    """Load what the token at `position` left in a block. Before position 0 that is zeros."""
    exists = position + tl.zeros(addresses.shape, tl.int32) >= 0
    return tl.load(addresses, exists, other=0.0, eviction_policy=EVICTION)


@triton.jit
def next_stop(
    snapshots: tl.tensor, first: tl.tensor, done: tl.tensor, end: tl.tensor, SNAPSHOTS: tl.constexpr
) -> tl.tensor:
    """Return the first snapshot after `done`, or `end` if that is sooner.

    `snapshots` points at one slot's. `done`, `end` and the result count tokens from position `first`.
    """
    for index in tl.static_range(SNAPSHOTS):
        at = tl.load(snapshots + 2 * index) - first
        end = tl.where(at > done, tl.minimum(at, end), end)
    return end


@triton.jit
def read_stop(
    snapshots: tl.tensor, index: tl.tensor, length: tl.tensor, block: tl.tensor, SNAPSHOTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a snapshot's length and block. At index SNAPSHOTS it is the row's own `length` and `block`."""
    listed, entry = tl.cast(index, tl.int32) < SNAPSHOTS, snapshots + 2 * index
    return tl.load(entry, listed, other=length), tl.load(entry + 1, listed, other=block).to(tl.int64)
