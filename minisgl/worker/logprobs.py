"""Logprobs of sampled tokens and of prompts. They are computed on the device and copied asynchronously."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from minisgl.core.logprob import LOGPROB_FLOOR, Logprob
from minisgl.core.plan import Join, StepPlan
from minisgl.core.sampling_params import MAX_TOP_LOGPROBS
from minisgl.layers.norm import Normed
from minisgl.worker.device import upload
from minisgl.worker.forward_pass import ForwardPass


class Scores(NamedTuple):
    """Logprobs being copied to the host, [rows, 1 + top]. Column 0 is the row's own token."""

    token_ids: Tensor
    logprobs: Tensor

    @classmethod
    def of(cls, distributions: Tensor, tokens: Tensor, top: int) -> "Scores":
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


class OutputLogprobs:
    """Tracks which slots asked for logprobs, so that a step without any of them computes none."""

    def __init__(self) -> None:
        self.tops: dict[int, int] = {}

    def admit(self, joins: list[Join]) -> None:
        for join in joins:
            self.tops.pop(join.slot, None)
            if join.params.logprobs is not None:
                self.tops[join.slot] = join.params.logprobs

    def wanted(self, slots: list[int]) -> dict[int, int]:
        """Map each row that asked for logprobs to its number of top logprobs."""
        tops = self.tops
        return {row: tops[slot] for row, slot in enumerate(slots) if slot in tops} if tops else {}


def read_rows(scores: Scores, tops: dict[int, int]) -> dict[int, Logprob]:
    """Return the logprobs of the rows in `tops`, each cut to the number of top logprobs that it asked for."""
    entries = scores.read()
    for row, top in tops.items():
        del entries[row].top_ids[top:], entries[row].top_logprobs[top:]
    return {row: entries[row] for row in tops}


def score_prompts(forward_pass: ForwardPass, states: Normed, plan: StepPlan) -> list[list[Scores]]:
    """Compute the prompt logprobs of each chunk in `plan.scored`.

    A chunk is projected to logits in slices that fit the forward_pass's logits buffer, so its length costs no
    memory. The result has a `Scores` for each slice of each chunk.
    """
    starts, part_size = [0, *itertools.accumulate(plan.counts)], len(forward_pass.logits)
    scored = []
    for chunk in plan.scored:
        targets, parts = upload(chunk.next_tokens, forward_pass.logits.device), []
        hidden = states.hidden[starts[chunk.row] :][: len(targets)]
        for first in range(0, len(targets), part_size):
            part = slice(first, first + part_size)
            logits = forward_pass.project(Normed(hidden[part], states.norm))
            parts.append(Scores.of(forward_pass.model.kernels.log_softmax(logits), targets[part], chunk.top))
        scored.append(parts)
    return scored
