"""The offline workloads. Published figures depend on every number here, the seed included."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple, Self


class Lengths(NamedTuple):
    prompt: int
    output: int


@dataclass(frozen=True)
class Workload:
    requests: tuple[Lengths, ...]
    repeats: int = 1
    shared_prefix: int = 0  # counted in each prompt's length
    top_k: int = -1
    top_p: float = 1.0

    @property
    def output_tokens(self) -> int:
        return sum(request.output for request in self.requests)

    def warm_up(self) -> Self:
        """Enough of it to compile the kernels that it needs."""
        return replace(self, requests=tuple(Lengths(r.prompt, min(r.output, 4)) for r in self.requests[:16]))


def _uneven(count: int) -> tuple[Lengths, ...]:
    rng = random.Random(0)
    return tuple(Lengths(prompt=rng.randint(100, 1024), output=rng.randint(100, 1024)) for _ in range(count))


WORKLOADS: Mapping[str, Workload] = MappingProxyType(
    {
        "batch": Workload(_uneven(256)),
        "single": Workload((Lengths(128, 512),), repeats=2),
        "small": Workload((Lengths(512, 256),) * 16, repeats=2, top_k=20, top_p=0.95),
        "prefix": Workload((Lengths(4096 + 64, 128),) * 128, shared_prefix=4096),
        "ttft-128": Workload((Lengths(128, 1),), repeats=9),
        "ttft-8k": Workload((Lengths(8192, 1),), repeats=3),
        "ttft-32k": Workload((Lengths(32768, 1),), repeats=2),
        "long": Workload((Lengths(15000, 256),) * 8),
    }
)
