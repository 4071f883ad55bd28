"""Keeps each running request's sampling parameters on the device, and turns logits into tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from minisgl.core import SamplingParams
from minisgl.core.plan import NEWEST, REJECTED, Join, Masks, StepPlan
from minisgl.worker.layout import Columns
from minisgl.worker.transfer import stage, upload
from minisgl_kernels.sampling.sampling import IN_OUTPUT, IN_PROMPT, Setting
from minisgl_kernels.selection import Kernels

_GREEDY_BELOW = 1e-5
_MAX_REJECTED = 64  # more draft tokens than a step has
_MAX_TEMPERATURE = 1e20  # its inverse must stay above zero in float32


@dataclass(frozen=True)
class _Bias:
    """Values to add to some of a request's logits, as long as its sequence is shorter than `until_length`."""

    token_ids: np.ndarray
    values: np.ndarray
    until_length: float


class Sampler:
    """Applies penalties, logit biases, grammar masks and top-k/top-p/min-p, in that order, and samples.

    Its state is indexed by slot. The host tracks which slots use each feature, so a step launches only the
    kernels that its requests need.
    """

    def __init__(self, newest: Tensor, vocab_size: int, max_rows: int, kernels: Kernels) -> None:
        """`newest`, [slots + 1], holds the last sampled token of each slot, including the padding slot."""
        self.newest, self.vocab_size, self.kernels = newest, vocab_size, kernels
        self.device, num_slots = newest.device, len(newest)
        self.host_settings = np.array([_settings(SamplingParams(), vocab_size)] * num_slots, dtype=np.float32)
        self.host_noise_keys = np.zeros(num_slots, dtype=np.uint64)
        self.settings = upload(self.host_settings, self.device)
        self.drawn = newest.new_zeros(max_rows)
        self.noise_keys = newest.new_zeros(num_slots, 2)
        # A slot's counts are reset only for a request with penalties. Without any, stale counts do no harm.
        self.token_counts = newest.new_empty(num_slots, vocab_size)
        self.filtered: set[int] = set()  # slots with top-k, top-p or min-p
        self.penalised: set[int] = set()
        self.biases: dict[int, list[_Bias]] = {}

    def join(self, joins: list[Join]) -> None:
        """Set up the sampling state of the requests that have just been given a slot."""
        for join in joins:
            settings = self.host_settings[join.slot]
            settings[:] = _settings(join.params, self.vocab_size)
            self.host_noise_keys[join.slot] = join.noise_key
            self.filtered.discard(join.slot)
            self.penalised.discard(join.slot)
            self.biases.pop(join.slot, None)
            if settings[Setting.TOP_K] or settings[Setting.TOP_P] < 1 or settings[Setting.MIN_P]:
                self.filtered.add(join.slot)
            if join.params.has_penalties:
                self.penalised.add(join.slot)
                self._count_history(join)
            if biases := _biases(join):
                self.biases[join.slot] = biases
        if joins:
            self.settings.copy_(stage(self.host_settings, self.device), non_blocking=True)
            halves = self.host_noise_keys.view(np.int32).reshape(-1, 2)
            self.noise_keys.copy_(stage(halves, self.device), non_blocking=True)

    def sample(
        self,
        logits: Tensor,
        plan: StepPlan,
        columns: Columns[Tensor],
        masks: Masks | None,
        draw: Callable[[], None] | None,
    ) -> Tensor:
        """Sample from `logits`, [rows, vocabulary], which are changed in place. Returns [sampled rows]
        tokens.

        Each request's token is also written to `newest`. Rows of rejected draft tokens return REJECTED.
        `draw`, if given, replays a CUDA graph of `self.draw`.
        """
        count = plan.num_sampled
        host_slots, slots = plan.slots[:count], columns.sampled_slots[:count]
        if penalised := not self.penalised.isdisjoint(host_slots):
            if plan.draft_tokens:
                self._penalise_draft_tokens(logits[:count], plan, columns)
            else:
                self.kernels.apply_penalties(logits[:count], slots, self.settings, self.token_counts)
        self.add_biases(logits, plan, columns.sampled_lengths)
        if masks and masks.rows:
            both = np.concatenate([np.frombuffer(masks.bits, np.int32), masks.rows], dtype=np.int32)
            bits, rows = upload(both, self.device).tensor_split([-len(masks.rows)])
            self.kernels.apply_masks(logits, rows, bits.view(len(rows), -1))
        if draw:
            draw()
        else:
            self.draw(logits, columns, may_filter=not self.filtered.isdisjoint(host_slots))
        tokens = drawn = self.drawn[:count]
        if plan.draft_tokens:
            tokens = self.kernels.verify_draft_tokens(
                drawn, columns.tokens[: plan.num_decodes], slots, self.newest
            )
        if penalised:
            added = (tokens != REJECTED).int() * IN_OUTPUT
            indices = slots.long() * self.vocab_size + drawn.clamp(min=0)  # NO_TOKEN is not a valid id
            self.token_counts.view(-1).index_add_(0, indices, added)
        return tokens

    def draw(self, logits: Tensor, columns: Columns[Tensor], may_filter: bool) -> None:
        """Filter and sample into `self.drawn` and `newest`: the part of sampling that a CUDA graph can
        capture.
        """
        slots, logits = columns.sampled_slots, logits[: len(columns.sampled_slots)]
        cutoffs = self.kernels.find_cutoffs(logits, slots, self.settings) if may_filter else None
        lengths = columns.sampled_lengths
        self.kernels.sample(
            logits, slots, lengths, self.settings, self.noise_keys, cutoffs, self.newest, self.drawn
        )

    def distributions(self, logits: Tensor, slots: Tensor) -> Tensor:
        """The logprobs that `sample` has just drawn these rows from. A greedy row's are at temperature 1."""
        inverse_temperature = self.settings[slots, Setting.INVERSE_TEMPERATURE, None]
        scores = (logits - logits.amax(1, keepdim=True)) * inverse_temperature.where(
            inverse_temperature > 0, 1
        )
        if self.filtered:
            cutoffs = self.kernels.find_cutoffs(logits, slots, self.settings)[:, None]
            scores.masked_fill_((logits < cutoffs) & (inverse_temperature > 0), -torch.inf)
        return self.kernels.log_softmax(scores)

    def draw_draft(self, logits: Tensor, slots: Tensor, lengths: Tensor) -> Tensor:
        """Draws a drafter's tokens with the noise of these lengths, and leaves `newest` as it is."""
        cutoffs = self.kernels.find_cutoffs(logits, slots, self.settings) if self.filtered else None
        unused = torch.empty_like(self.newest)
        self.kernels.sample(
            logits, slots, lengths, self.settings, self.noise_keys, cutoffs, unused, self.drawn
        )
        return self.drawn[: len(slots)].clamp(min=0)  # NO_TOKEN is not a valid id

    def _penalise_draft_tokens(self, logits: Tensor, plan: StepPlan, columns: Columns[Tensor]) -> None:
        """Apply penalties in a step that verifies draft tokens.

        Each row gets a copy of its request's token counts, plus the draft tokens up to and including its own.
        """
        slots, pairs, first = columns.sampled_slots[: len(logits)], [], 0
        for row, token in enumerate(plan.draft_tokens):
            first = row if token == NEWEST else first
            pairs += [(row, source) for source in range(first + 1, row + 1)]
        rows, sources = upload(np.array(pairs), self.device).unbind(1)
        counts, indices = self.token_counts[slots], rows * self.vocab_size + columns.tokens[sources]
        counts.view(-1).index_add_(0, indices, torch.full_like(indices, IN_OUTPUT, dtype=torch.int32))
        every_row = torch.arange(len(logits), dtype=torch.int32, device=self.device)
        self.kernels.apply_penalties(logits, every_row, self.settings[slots], counts)

    def _count_history(self, join: Join) -> None:
        """Fill a slot's token counts from its prompt, and from any output that it had before a preemption."""
        history = upload(join.history, self.device).long()
        prompt, output = history[: join.num_prompt_tokens], history[join.num_prompt_tokens :]
        counts = self.token_counts[join.slot].zero_().index_fill_(0, prompt, IN_PROMPT)
        counts.index_add_(0, output, torch.full_like(output, IN_OUTPUT, dtype=torch.int32))

    def add_biases(self, logits: Tensor, plan: StepPlan, lengths: Tensor) -> None:
        """Add each sampled row's biases in place. `lengths` is exact, and the plan's may be too high."""
        if not self.biases:
            return
        active = [
            (row, bias)
            for row, slot in enumerate(plan.slots[: plan.num_sampled])
            for bias in self.biases.get(slot, ())
            if plan.lengths[row] < bias.until_length + plan.follows_drafts * _MAX_REJECTED
        ]
        if active:
            indices = np.concatenate([row * self.vocab_size + bias.token_ids for row, bias in active])
            values = upload(np.concatenate([bias.values for _, bias in active]), self.device)
            if plan.follows_drafts:
                ends = np.repeat(
                    [(row, bias.until_length) for row, bias in active],
                    [len(bias.values) for _, bias in active],
                    axis=0,
                )
                rows, limits = upload(ends, self.device).unbind(1)
                values = values.where(lengths[rows.long()] < limits, 0)
            logits.view(-1).index_add_(0, upload(indices, self.device), values)


def _settings(params: SamplingParams, vocab_size: int) -> list[float]:
    """A request's row of the settings table, in the order of `Setting`."""
    penalties = [params.presence_penalty, params.frequency_penalty, params.repetition_penalty]
    if params.temperature < _GREEDY_BELOW or params.top_k == 1:
        return [0, 0, 1, 0, *penalties]
    top_k = params.top_k if 0 < params.top_k < vocab_size else 0
    return [1 / min(params.temperature, _MAX_TEMPERATURE), top_k, params.top_p, params.min_p, *penalties]


def _biases(join: Join) -> list[_Bias]:
    """A request's logit biases: its `logit_bias`, and -inf on its stop tokens until it has `min_tokens`."""
    ban = dict.fromkeys(join.stop_ids if join.params.min_tokens else (), -np.inf)
    spans = [(join.params.logit_bias, np.inf), (ban, join.num_prompt_tokens + join.params.min_tokens)]
    return [
        _Bias(np.array(list(bias), dtype=np.int64), np.array(list(bias.values()), dtype=np.float32), until)
        for bias, until in spans
        if bias
    ]
