"""Measures the errors against the reference, and sets their limits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from minisgl.check.reference import Scores
from minisgl.config import Config
from minisgl.core.model_spec import ModelSpec

# Limits on the mean error of a token's logprob; docs/check.md has what a right model shows.
_BY_DTYPE = {"float32": 0.001, "float16": 0.01, "bfloat16": 0.07}
_FP8_CACHE, _FP8_WEIGHTS = 0.3, 0.4
_INEXACT_REFERENCE = 1.5  # both sides round
_TIMES_OWN_ERROR = 2
_WORST_OVER_MEAN = 30
_WORST_WITH_EXPERTS = 5.0  # any rounding can send a token to another expert
_MIN_AGREEMENT = 0.9


class Errors(NamedTuple):
    mean: float
    worst: float
    same_best: float  # the share of positions with the reference's best token
    shortfalls: Tensor  # [tokens], how far the reference puts the chosen token below its own best

    def agreement(self, tie: float) -> float:
        """The share of positions whose best token is the reference's, or within `tie` of it."""
        return float((self.shortfalls <= tie).double().mean())


class Limits(NamedTuple):
    mean: float  # also how near two logprobs must be to count as tied
    worst: float
    agreement: float = _MIN_AGREEMENT

    def exceeded_by(self, errors: Errors) -> list[str]:
        """The names of the measures that are out of bounds. NaN always is."""
        holds = {
            "mean error": errors.mean <= self.mean,
            "worst error": errors.worst <= self.worst,
            "best token": errors.agreement(self.mean) >= self.agreement,
        }
        return [name for name, within in holds.items() if not within]


def measure(logprobs: Tensor, reference: Scores, candidate: int, rows: slice) -> Errors:
    """Compare a run's `logprobs` and best tokens, which are the reference's `candidate`, over `rows`."""
    errors = (logprobs - reference.logprobs)[rows].abs()
    shortfalls = (reference.best_logprobs - reference.logprobs_of_choices[:, candidate])[rows]
    same_best = float((shortfalls == 0).double().mean())
    return Errors(float(errors.mean()), float(errors.max()), same_best, shortfalls)


def perplexity(logprobs: Tensor) -> float:
    return float(torch.exp(-logprobs.double().mean()))


def choose_limits(
    config: Config, spec: ModelSpec, dtype: str, rounds_to_fp8: bool, own: Errors | None
) -> Limits:
    """`own` is transformers' error at `dtype`, or None if the reference itself is at that dtype."""
    rounding, worst = _BY_DTYPE[dtype], _WORST_WITH_EXPERTS if spec.has_experts else 0.0
    if own is None and dtype != "float32":
        rounding *= _INEXACT_REFERENCE
    elif own is not None and math.isfinite(own.worst):  # some models are more sensitive than others
        rounding = max(rounding, _TIMES_OWN_ERROR * own.mean)
        worst = max(worst, _TIMES_OWN_ERROR * own.worst)
    # The reference has a quantised checkpoint's very weights, so a weight-only format adds nothing.
    mean = math.hypot(
        rounding, _FP8_CACHE if config.kv_cache_dtype != "auto" else 0, _FP8_WEIGHTS if rounds_to_fp8 else 0
    )
    return Limits(mean, max(worst, _WORST_OVER_MEAN * mean))
