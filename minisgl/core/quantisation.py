"""Describes how a checkpoint is quantised: which of its modules are stored in which format."""

import functools
import re
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

WHOLE = 0  # a block's size along an axis that it spans
BY_CHANNEL, BY_TENSOR = (1, WHOLE), (WHOLE, WHOLE)
Extent = Annotated[int, Meta(ge=0)]


class Scheme(Struct, frozen=True):
    """How one matrix is stored."""

    format: str  # a key of `minisgl.checkpoint.formats.selection.FORMATS`
    block: tuple[Extent, Extent]  # how many weights share a scale, along N and along K
    symmetric: bool = True  # else integers have a zero point beside each scale


class Target(Struct, frozen=True):
    """Some modules, and their scheme."""

    patterns: tuple[str, ...]  # regular expressions, for the start of a module's name
    scheme: Scheme


BLOCK_FP8 = Scheme("block_fp8", (128, 128))
HEAD_PATTERN = "lm_head$"


class Quantisation(Struct, frozen=True):
    """What a checkpoint's config says. A module's name is that of its weight, without `.weight`."""

    method: str  # the config's `quant_method`
    default: Scheme | None = BLOCK_FP8  # of the linear layers that no target names
    targets: tuple[Target, ...] = ()  # the first that matches counts
    ignore: tuple[str, ...] = (HEAD_PATTERN,)  # patterns, as a target's, of modules that stay floats
    on_load: bool = False  # the checkpoint holds floats

    @property
    def schemes(self) -> list[Scheme]:
        """Every scheme that some module may have."""
        return [target.scheme for target in self.targets] + ([self.default] if self.default else [])

    def scheme_of(self, module: str) -> Scheme | None:
        """Find a module's scheme, or None if it is floats."""
        return None if _matches(self.ignore, module) else next(self.candidates(module), None)

    def candidates(self, module: str) -> Iterator[Scheme]:
        """List the schemes that a module can have if it is quantised, the likeliest first."""
        yield from (target.scheme for target in self.targets if _matches(target.patterns, module))
        if self.default:
            yield self.default


def _matches(patterns: tuple[str, ...], module: str) -> bool:
    """Match a module's name, also as it is spelt inside a model for images."""
    if not patterns:
        return False
    spellings = module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1)
    return any(map(any_of(patterns).match, spellings))


@functools.cache
def any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Compile patterns as one, since a config may list hundreds of modules. Raises `re.error`."""
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))
