"""Logprobs of sampled tokens and of prompts. They are computed on the device and copied asynchronously."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from minisgl.core.logprob import LOGPROB_FLOOR, Logprob
from minisgl.core.plan import Join, StepPlan
from minisgl.core.sampling_params import MAX_TOP_LOGPROBS
from minisgl.layers.norm import Normed
from minisgl.worker.forward_pass import ForwardPass
from minisgl.worker.sampler import Sampler
from minisgl.worker.transfer import upload
from minisgl_kernels.selection import Kernels


class LogprobTensors(NamedTuple):
    """Logprobs being copied to the host, [rows, 1 + top]. Column 0 is the row's own token."""

    token_ids: Tensor
    logprobs: Tensor

    @classmethod
    def of(cls, distributions: Tensor, tokens: Tensor, top: int) -> "LogprobTensors":
        """Gather the logprobs of `tokens`, [rows], and of the `top` likeliest, and start copying them.

        `distributions` is the log-softmax of the logits, [rows, vocabulary].
        """
        # topk's order of ties depends on k, so k is always the maximum, whatever the batch asks for.
        likeliest = distributions.topk(min(MAX_TOP_LOGPROBS, distributions.shape[1]) if top else 0).indices
        token_ids = torch.cat([tokens.long()[:, None], likeliest[:, :top]], 1)
        logprobs = distributions.gather(1, token_ids).nan_to_num_(LOGPROB_FLOOR).clamp_(min=LOGPROB_FLOOR)
        return cls(token_ids.to("cpu", non_blocking=True), logprobs.to("cpu", non_blocking=True))

    def read(self) -> list[Logprob]:
        """Convert to a `Logprob` per row. The device must have finished the copy."""
        rows = zip(self.token_ids.tolist(), self.logprobs.tolist(), strict=True)
        return [Logprob(ids[0], values[0], ids[1:], values[1:]) for ids, values in rows]


class RowLogprobs(NamedTuple):
    """The logprobs of a step's sampled tokens, being copied to the host."""

    tensors: LogprobTensors
    tops: dict[int, int]  # for each row that asked, how many top logprobs it wants

    def read(self) -> dict[int, Logprob]:
        entries = self.tensors.read()
        for row, top in self.tops.items():
            del entries[row].top_ids[top:], entries[row].top_logprobs[top:]
        return {row: entries[row] for row in self.tops}


class OutputLogprobs:
    """Tracks which slots asked for logprobs, so that a step without any of them computes none."""

    def __init__(self, sampler: Sampler, kernels: Kernels, mode: str) -> None:
        self.sampler, self.kernels, self.are_processed = sampler, kernels, mode == "processed_logprobs"
        self.tops: dict[int, int] = {}  # by slot
        self._row_tops: dict[int, int] = {}  # of the step being sampled
        self._raw: Tensor | None = None

    def join(self, joins: list[Join]) -> None:
        for join in joins:
            self.tops.pop(join.slot, None)
            if join.params.logprobs is not None:
                self.tops[join.slot] = join.params.logprobs

    def before_sampling(self, plan: StepPlan, logits: Tensor) -> None:
        """Takes the raw distributions, if they are wanted, since the sampler changes the logits."""
        slots = plan.slots[: plan.num_sampled] if self.tops else []
        self._row_tops = {row: self.tops[slot] for row, slot in enumerate(slots) if slot in self.tops}
        if self._row_tops and not self.are_processed:
            self._raw = self.kernels.log_softmax(logits[: plan.num_sampled])

    def after_sampling(self, plan: StepPlan, logits: Tensor, slots: Tensor) -> RowLogprobs | None:
        """Starts to copy the sampled tokens' logprobs to the host, if any row asked for them."""
        if not (tops := self._row_tops):
            return None
        count, distributions, self._raw = plan.num_sampled, self._raw, None
        if distributions is None:
            distributions = self.sampler.distributions(logits[:count], slots[:count])
        tokens = self.sampler.drawn[:count].clamp(min=0)  # NO_TOKEN is no id
        return RowLogprobs(LogprobTensors.of(distributions, tokens, max(tops.values())), tops)


def score_prompts(forward_pass: ForwardPass, states: Normed, plan: StepPlan) -> list[list[LogprobTensors]]:
    """Compute the prompt logprobs of each chunk in `plan.scored`.

    A chunk is projected to logits in slices that fit the logits buffer, so its length costs no
    memory. The result has a `LogprobTensors` for each slice of each chunk.
    """
    starts, part_size = [0, *itertools.accumulate(plan.counts)], len(forward_pass.logits)
    scored = []
    for chunk in plan.scored:
        targets, parts = upload(chunk.next_tokens, forward_pass.logits.device), []
        hidden = states.hidden[starts[chunk.row] :][: len(targets)]
        for first in range(0, len(targets), part_size):
            part = slice(first, first + part_size)
            logits = forward_pass.project(Normed(hidden[part], states.norm))
            parts.append(
                LogprobTensors.of(forward_pass.model.kernels.log_softmax(logits), targets[part], chunk.top)
            )
        scored.append(parts)
    return scored
