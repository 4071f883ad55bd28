"""Reads the parts of a `quantization_config` that methods spell alike."""

import re
from typing import Any

import msgspec

from minisgl.core import StartupError
from minisgl.core.quantisation import HEAD_PATTERN, WHOLE

Settings = dict[str, Any]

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
