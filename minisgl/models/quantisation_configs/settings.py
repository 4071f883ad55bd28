"""Reads the parts of a `quantization_config` that methods spell alike."""

import re
from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec

from minisgl.core import StartupError
from minisgl.core.quantisation import HEAD_PATTERN, WHOLE, Quantisation, Scheme, Target

Settings = dict[str, Any]

FLOAT_BITS = 16  # as a module's `bits`, it means that the module is not quantised
_GROUP_STEP = 32


def require(key: str, value: Any, *known: Any) -> None:
    """Refuse any value but the known ones."""
    if value not in known:
        takes = ", ".join(repr(one) for one in known if one is not None) or "none"
        raise StartupError(
            f"quantization_config: {key} {value!r:.80} is not supported; minisgl takes {takes}"
        )


def integer_block(group_size: int) -> tuple[int, int]:
    """The block of 4-bit integers that share a scale. A size of -1 stands for a whole row."""
    if group_size != -1 and (group_size <= 0 or group_size % _GROUP_STEP):
        raise StartupError(
            f"quantization_config: group_size {group_size} is not supported; "
            f"minisgl takes a multiple of {_GROUP_STEP}, or -1 for a whole row"
        )
    return 1, WHOLE if group_size == -1 else group_size


def unconverted(settings: Settings) -> tuple[str, ...]:
    """Patterns for the head and the modules listed as floats. An entry is any dotted part of a name."""
    listed = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or []
    parts = (re.escape(name.strip(".")).replace(r"\*", ".*") for name in msgspec.convert(listed, list[str]))
    return HEAD_PATTERN, *(rf"(?:.*\.)?{part}(?:\.|$)" for part in parts)


def dynamic(settings: Settings) -> dict[str, Settings]:
    """Read GPTQModel's `dynamic`, for `by_module`. A pattern after `-:` leaves its modules as floats."""
    given = msgspec.convert(settings.get("dynamic") or {}, dict[str, Settings | None])
    return {
        re.sub("^[+-]:", "", pattern): {"bits": FLOAT_BITS} if pattern.startswith("-:") else changes or {}
        for pattern, changes in given.items()
    }


def by_module(
    method: str, settings: Settings, scheme_of: Callable[[Settings], Scheme], special: dict[str, Settings]
) -> Quantisation:
    """Combine a method's settings with `special`, which maps patterns to what differs for those modules."""
    default = scheme_of(settings)
    floats = tuple(pattern for pattern, changes in special.items() if changes.get("bits") == FLOAT_BITS)
    schemes = (
        (pattern, scheme_of(settings | changes))
        for pattern, changes in special.items()
        if changes.get("bits") != FLOAT_BITS
    )
    # A config may list every expert, so neighbours with one scheme share a target.
    targets = tuple(
        Target(tuple(pattern for pattern, _ in run), scheme)
        for scheme, run in groupby(schemes, itemgetter(1))
    )
    head, *listed = unconverted(settings)
    names_head = any("lm_head" in pattern for target in targets for pattern in target.patterns)
    heads = () if settings.get("lm_head") or names_head else (head,)
    return Quantisation(method, default, targets, (*heads, *listed, *floats, *_unlisted(settings)))


def _unlisted(settings: Settings) -> tuple[str, ...]:
    """A pattern for the modules of a layer that `modules_in_block_to_quantize` leaves out, if it is given."""
    given = msgspec.convert(settings.get("modules_in_block_to_quantize") or [], list[list[str] | str])
    names = {name for entry in given for name in ([entry] if isinstance(entry, str) else entry)}
    listed = sorted({re.sub(r"\b\d+\b", r"\\d+", re.escape(name)) for name in names})  # one for all experts
    return (rf".*\.layers\.\d+\.(?!(?:{'|'.join(listed)})$)",) if listed else ()
