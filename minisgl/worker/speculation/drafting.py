"""Runs a drafter on the device. Its tokens go into the model's step without passing the host.

A drafter keeps its KV under the model's page ids, and follows each of the model's steps with the same rows.
So its KV is in the prefix cache too, and its prompts are chunked by the same budget.
"""

import dataclasses
import functools
import itertools

import torch
from msgspec.structs import replace
from torch import Tensor

from minisgl.checkpoint.weights.loader import draft_token_ids
from minisgl.core.plan import MAX_DRAFTING_REQUESTS, NEWEST, REJECTED, Capacity, StepPlan
from minisgl.distributed.group import Group
from minisgl.models.decoder import Decoder
from minisgl.models.drafters.drafter import Drafter
from minisgl.models.drafters.eagle3 import Eagle3
from minisgl.worker.forward_pass import Step
from minisgl.worker.graphs import Replay, StepGraphs
from minisgl.worker.layout import StepSize
from minisgl.worker.model_runner import ModelRunner
from minisgl.worker.speculation.draft_rows import DraftRows
from minisgl.worker.transfer import stage, upload


class DraftModel:
    """A smaller model, which reads the same tokens as the target."""

    def __init__(self, runner: ModelRunner, capacity: Capacity, group: Group) -> None:
        self.runner, self.capacity, self.group = runner, capacity, group
        self.max_rows = min(capacity.num_slots, MAX_DRAFTING_REQUESTS) + capacity.max_draft_tokens
        self.graphs: dict[StepSize, Replay] = {}  # of `_follow`, on the inputs of the model's own graphs

    def capture(self, target: StepGraphs, max_rows: int) -> None:
        self.runner.capture(self.capacity, min(max_rows, MAX_DRAFTING_REQUESTS), decodes_only=True)
        for graph in reversed(target.graphs) if self.runner.graphs.graphs else ():
            self.graphs[graph.size] = target.capture(functools.partial(self._follow, graph.load(StepPlan())))

    def draft(self, plan: StepPlan, step: Step, requests: list[DraftRows]) -> None:
        """Overwrites the step's draft tokens. They are drawn with the model's noise, to agree more often."""
        columns, sampler = step.device, self.runner.sampler
        for level in range(max(one.num_drafts for one in requests)):
            # Each of these rows predicts the draft token in the row after it.
            host_rows = [one.row + level for one in requests if one.num_drafts > level]
            rows = upload(host_rows, columns.tokens.device)
            slots, lengths = columns.slots[rows], columns.lengths[rows]
            host_slots, host_lengths = (
                [column[row] for row in host_rows] for column in (plan.slots, plan.lengths)
            )
            decodes = StepPlan(
                host_slots,
                [1] * len(rows),
                host_lengths,
                [],
                len(rows),
                len(rows),
                follows_drafts=plan.follows_drafts,
            )
            logits = self._logits(level, decodes, slots, lengths, columns.tokens[rows])
            sampler.add_biases(logits, decodes, lengths)
            tokens = sampler.draw_draft(logits, slots, lengths)
            if self.group.size > 1:  # all ranks must verify the same, and a replicated model's may differ
                tokens = self.group.all_reduce(tokens.float() * (self.group.rank == 0)).int()
            columns.tokens[rows + 1] = tokens

    def before_sampling(self, plan: StepPlan, step: Step) -> None:
        # Under load its steps would cost much and serve nobody. The gap in its KV only lowers acceptance.
        if plan.prompt_tokens or plan.draft_tokens or plan.num_decodes <= MAX_DRAFTING_REQUESTS:
            self._run_follow(step)

    def after_sampling(self, plan: StepPlan, step: Step, tokens: Tensor) -> None:
        return

    def _logits(
        self, level: int, decodes: StepPlan, slots: Tensor, lengths: Tensor, tokens: Tensor
    ) -> Tensor:
        """Runs one token of each request, at the lengths that the device has."""
        step, graph = self.runner.load(decodes)
        step.device.lengths[: len(slots)], step.device.tokens[: len(slots)] = lengths, tokens
        self.runner.forward(step, graph)
        return self.runner.forward_pass.logits[: len(slots)]

    def _run_follow(self, step: Step) -> None:
        if step.in_graph and step.size in self.graphs:
            self.graphs[step.size]()
        else:
            self._follow(step)

    def _follow(self, step: Step) -> None:
        """Writes the KV of all a step's tokens. Only the first few rows may draft, and so get a state."""
        self.runner.forward_pass.hidden_states(step, step.device.sampled_tokens[: self._num_kept(step)])

    def _num_kept(self, step: Step) -> int:
        """How many rows get a hidden state. A large batch won't draft soon, so it only writes its KV."""
        return 0 if step.size.decodes > 2 * self.max_rows and not step.size.prefills else self.max_rows


class StateDrafter(DraftModel):
    """MTP or EAGLE-3. It follows a step after the sampling, since each position needs the next token."""

    def __init__(self, runner: ModelRunner, capacity: Capacity, group: Group, target: ModelRunner) -> None:
        super().__init__(runner, capacity, group)
        assert isinstance(runner.model, Drafter) and isinstance(target.model, Decoder)
        self.model = model = runner.model
        model.attach(target.model, capacity.max_step_tokens, self.max_rows)
        if isinstance(model, Eagle3):
            model.head.token_ids = draft_token_ids(model.spec, runner.setup.files).to(model.inputs.device)
        self.next_tokens = torch.zeros(
            capacity.max_step_tokens, dtype=torch.int32, device=model.inputs.device
        )
        # Each slot's output at its last accepted token, from which its first draft token comes.
        self.states = model.inputs.new_zeros(capacity.num_slots + 1, model.spec.hidden_size)

    def before_sampling(self, plan: StepPlan, step: Step) -> None:
        return

    def after_sampling(self, plan: StepPlan, step: Step, tokens: Tensor) -> None:
        """`tokens` has each sampled row's, or REJECTED."""
        count, columns = len(tokens), step.device
        if plan.prompt_tokens:
            following = [0] * plan.num_decodes + plan.prompt_tokens[1:] + [0]
            for end, token in zip(
                list(itertools.accumulate(plan.counts))[count:], plan.next_tokens, strict=True
            ):
                following[end - 1] = token
            self.next_tokens[: len(following)].copy_(stage(following, tokens.device), non_blocking=True)
        self.next_tokens[columns.sampled_tokens[:count]] = tokens.clamp(min=0)
        self._run_follow(step)
        slots = columns.sampled_slots[: min(count, self._num_kept(step))]
        if plan.draft_tokens:
            is_accepted = tokens[: len(slots)] != REJECTED
            is_draft = upload([int(token != NEWEST) for token in plan.draft_tokens[1:]], tokens.device).bool()
            is_accepted[: len(is_draft)] &= ~(is_draft & is_accepted[1 : len(is_draft) + 1])  # only the last
            slots = slots.where(is_accepted, len(self.states) - 1)
        self.states[slots] = self.model.outputs[: len(slots)]

    def _logits(
        self, level: int, decodes: StepPlan, slots: Tensor, lengths: Tensor, tokens: Tensor
    ) -> Tensor:
        if not level:
            return self.runner.forward_pass.project(self.model.norm(self.states[slots]))
        self.model.read_own(self.states[slots])
        decodes = replace(decodes, lengths=[length - 1 for length in decodes.lengths])
        logits = super()._logits(level, decodes, slots, lengths - 1, tokens)
        self.states[slots] = self.model.outputs[: len(slots)]
        return logits

    def _follow(self, step: Step) -> None:
        self.model.read_features(count := step.size.tokens)
        super()._follow(
            dataclasses.replace(step, device=step.device._replace(tokens=self.next_tokens[:count]))
        )
