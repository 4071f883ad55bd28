"""From a model's last states or logits to each prompt's vector or score."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from minisgl.core import StartupError
from minisgl.core.errors import one_line
from minisgl.core.plan import NO_TOKEN, StepPlan, StepResult
from minisgl.core.pooling import DenseSpec, PoolingMode, PoolingOptions, PoolingSpec
from minisgl.worker.transfer import upload


class Pooled(NamedTuple):
    """A step's results on their way to the host."""

    values: Tensor  # [rows, size]
    options: list[PoolingOptions | None]  # None for a row that generates
    normalise: bool

    def add_to(self, result: StepResult) -> StepResult:
        result.pooled = [b""] * len(self.options)
        for row, (vector, options) in enumerate(zip(self.values.numpy(), self.options, strict=True)):
            if options:
                vector = vector[: options.dimensions]
                vector = vector / max(float(np.linalg.norm(vector)), 1e-12) if self.normalise else vector
                result.pooled[row] = vector.tobytes()
                if not np.isfinite(vector).all():
                    result.tokens[row] = NO_TOKEN
        return result


class Pooler:
    def __init__(self, spec: PoolingSpec, folder: str, device: torch.device) -> None:
        self.spec = spec
        self.dense = nn.Sequential(*(_dense(layer, folder) for layer in spec.dense)).to(device)
        self._of_slots: dict[int, PoolingOptions | None] = {}

    def options(self, plan: StepPlan) -> list[PoolingOptions | None]:
        """Those of each row that ends in this step. Call it for every plan, to learn of those that join."""
        self._of_slots |= {join.slot: join.pooling for join in plan.joins}
        return [self._of_slots.get(slot) for slot in plan.slots[: plan.num_sampled]]

    def of_decoder(self, outputs: Tensor, plan: StepPlan) -> Pooled | None:
        """`outputs` has each row's logits, or an embedding model's final state."""
        if not any(options := self.options(plan)):
            return None
        outputs = outputs[: len(options)]
        if self.spec.task == "score":
            ids = np.array([one.label_ids if one else (0, 0) for one in options], np.int64)
            outputs = outputs.gather(1, upload(ids, outputs.device)).diff(dim=1)
        return self.finish(outputs, options)

    def finish(self, values: Tensor, options: list[PoolingOptions | None]) -> Pooled:
        """`values` is each row's pooled state, or its logit. Starts the copy to the host."""
        values = self.dense(values.float())
        if self.spec.task == "score" and self.spec.sigmoid:
            values = values.sigmoid()
        return Pooled(values.to("cpu", non_blocking=True, copy=True), options, self.spec.normalise)


def pool(states: Tensor, is_pooled: Tensor, mode: PoolingMode) -> Tensor:
    """From [prompts, length, hidden_size] to [prompts, hidden_size], over the tokens that are marked."""
    places = torch.arange(1, states.shape[1] + 1, device=states.device)
    if mode == "max":
        return states.where(is_pooled[..., None], -torch.inf).amax(1)
    if mode in ("cls", "lasttoken"):
        chosen = (is_pooled * (places.flip(0) if mode == "cls" else places)).argmax(1)
        return states[torch.arange(len(states), device=states.device), chosen]
    weights = (is_pooled * places if mode == "weightedmean" else is_pooled).float()
    total = weights.sum(1, keepdim=True)
    return (states * weights[..., None]).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _dense(spec: DenseSpec, folder: str) -> nn.Module:
    linear, path = nn.Linear(spec.in_features, spec.out_features, spec.bias), Path(folder, spec.file)
    try:
        linear.load_state_dict({name.removeprefix("linear."): one for name, one in load_file(path).items()})
    except (OSError, RuntimeError, SafetensorError) as error:
        raise StartupError(f"can't load {path}: {one_line(error)}") from None
    return nn.Sequential(linear.requires_grad_(False), getattr(nn, spec.activation)())
