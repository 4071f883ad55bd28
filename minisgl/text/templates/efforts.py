"""Replaces a reasoning effort that a chat template refuses with the nearest one that it takes.

Agents send "high" with every request, and Qwen3.8's template takes only "low", "medium" and "xhigh".
"""

from collections.abc import Callable

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


def effort_substitutes(takes: Callable[[str], bool]) -> dict[str, str]:
    """Map each refused effort to the nearest that is taken, or of two as near, to the higher."""
    taken = [rank for rank, effort in enumerate(_EFFORTS) if takes(effort)]
    return {
        effort: _EFFORTS[min(taken, key=lambda other: (abs(other - rank), -other))]
        for rank, effort in enumerate(_EFFORTS)
        if taken and rank not in taken
    }
