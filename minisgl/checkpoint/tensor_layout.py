"""Finds our layers' tensors where a checkpoint keeps them otherwise: behind a prefix, or in a stack."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

Header = tuple[str, tuple[int, ...]]  # a tensor's dtype and shape

_EMBEDDING = "embed_tokens.weight"
_EXPERT_STACK = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_scale_inv)?")


class View(NamedTuple):
    """Some rows of one matrix of a stored stack, which we read as a tensor of its own."""

    stack: str
    matrix: int
    rows: range


def wrapper_renames(names: Collection[str]) -> tuple[tuple[str, str], ...]:
    """Find the prefix of a language model that was saved inside a model for images.

    The config does not tell: transformers keeps the prefix when it saves the language model alone.
    """
    embeddings = [name for name in names if name.endswith(_EMBEDDING) and "language_model." in name]
    if not embeddings:
        return ()
    renames = [("model.", min(embeddings, key=len).removesuffix(_EMBEDDING))]
    if any(name.startswith("language_model.lm_head.") for name in names):  # a quantised one has no `weight`
        renames.append(("lm_head", "language_model.lm_head"))
    return tuple(renames)


def expert_views(headers: Mapping[str, Header], block_rows: int) -> Iterator[tuple[str, View]]:
    """Name each expert's matrices in stacks of [experts, N, K], as if they were stored one by one.

    The gate's rows come before the up projection's. FP8 scales are stacked alike, one for `block_rows` rows.
    """
    for stack, (_, shape) in headers.items():
        if len(shape) != 3 or not (match := _EXPERT_STACK.fullmatch(stack)):
            continue
        module, projections, scale = match[1], match[2].split("_"), match[3] or ""
        size = shape[1] // len(projections)
        if scale and len(projections) > 1:
            _, values_shape = headers.get(stack.removesuffix(scale), ("", ()))
            if values_shape[1:2] != (shape[1] * block_rows,) or shape[1] % 2:
                continue  # a block would span the gate and the up projection, so neither has its scales
        if size * len(projections) == shape[1]:
            for expert in range(shape[0]):
                for place, projection in enumerate(projections):
                    rows = range(place * size, (place + 1) * size)
                    yield f"{module}.{expert}.{projection}_proj.weight{scale}", View(stack, expert, rows)
