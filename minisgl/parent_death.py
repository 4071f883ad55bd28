"""Has Linux signal a process when its parent dies, which a busy or suspended process would not notice."""

import ctypes
import sys
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1


def parent_death_hook(signal_number: int) -> Callable[[], object] | None:
    """Return a function that asks for this signal in the process that calls it, or None except on Linux.

    The function loads nothing, so it is safe between fork and exec. Linux takes the parent to be the thread
    that started the process.
    """
    if sys.platform != "linux":
        return None
    prctl, argument = ctypes.CDLL(None).prctl, ctypes.c_ulong(signal_number)
    return lambda: prctl(_PR_SET_PDEATHSIG, argument)
