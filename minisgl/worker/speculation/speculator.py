"""All that a worker does for speculation, around a step's forward pass and its sampling."""

import torch
from torch import Tensor

from minisgl.core.plan import REJECTED, Capacity, StepPlan
from minisgl.distributed.group import Group
from minisgl.worker.forward_pass import Step
from minisgl.worker.model_runner import ModelRunner
from minisgl.worker.model_setup import ModelSetup
from minisgl.worker.speculation.draft_rows import draft_rows_of
from minisgl.worker.speculation.drafting import DraftModel, StateDrafter


class Speculator:
    """Keeps the accepted lengths on the device, so that the host can plan a step ahead without them."""

    def __init__(
        self, target: ModelRunner, draft: ModelSetup | None, capacity: Capacity, group: Group
    ) -> None:
        """Without `draft`, the plans bring their own draft tokens."""
        tables, logits = target.forward_pass.tables, target.forward_pass.logits
        self.target, self.rollback = target, target.recurrent and target.recurrent.rollback
        self.num_rejected = torch.zeros_like(tables.newest)  # by slot, in the last step with draft tokens
        self.drafter, self.runners = None, [target]
        if draft:
            runner = ModelRunner(draft, capacity, tables, target.sampler, logits, target.model)
            self.runners.append(runner)
            self.drafter = (
                StateDrafter(runner, capacity, group, target)
                if draft.spec.drafter
                else DraftModel(runner, capacity, group)
            )

    def capture(self, max_rows: int) -> None:
        """Call this once the model's own graphs are captured."""
        if self.drafter:
            self.drafter.capture(self.target.graphs, max_rows)

    def before_forward(self, plan: StepPlan, step: Step) -> None:
        columns, count, requests = step.device, plan.num_decodes, draft_rows_of(plan)
        if plan.follows_drafts and count:
            columns.lengths[:count] -= self.num_rejected[columns.slots[:count]]
            columns.sampled_lengths[:count] = columns.lengths[:count]
        if self.drafter and requests:
            self.drafter.draft(plan, step, requests)
        if self.rollback:
            self.rollback.prepare(requests, columns.lengths)

    def before_sampling(self, plan: StepPlan, step: Step) -> None:
        if self.drafter:
            self.drafter.before_sampling(plan, step)

    def after_sampling(self, plan: StepPlan, step: Step, tokens: Tensor) -> None:
        """`tokens` has each sampled row's, or REJECTED."""
        if plan.draft_tokens:
            slots = step.device.sampled_slots[: len(tokens)]
            self.num_rejected.zero_().index_add_(0, slots, (tokens == REJECTED).int())
            if self.rollback:
                self.rollback.restore(draft_rows_of(plan), self.num_rejected)
        if self.drafter:
            self.drafter.after_sampling(plan, step, tokens)
