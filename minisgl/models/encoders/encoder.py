"""Runs transformers' BERT or RoBERTa on prompts that are laid end to end, so that no GEMM sees padding."""

import copy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModel, AutoModelForSequenceClassification
from transformers.initialization import no_init_weights

from minisgl.core import StartupError
from minisgl.core.errors import one_line
from minisgl.models.encoders.config import is_classifier


class Bucket(NamedTuple):
    """Consecutive prompts of similar length, which attention pads to the longest and takes in one call."""

    indices: Tensor  # [prompts, length]: each token's place in the step; padding repeats the last one
    is_token: Tensor  # [prompts, length]: false for padding
    tokens: Tensor  # the places in `indices`, flattened, that are not padding

    def gather(self, values: Tensor) -> Tensor:
        """From [the step's tokens, ...] to [prompts, length, ...]."""
        return values.index_select(0, self.indices.flatten()).unflatten(0, self.indices.shape)


def _packed_attention(
    module: nn.Module, *tensors: Tensor, buckets: list[Bucket], scaling: float | None = None, **_: Any
) -> tuple[Tensor, None]:
    """From queries, keys and values of [1, heads, tokens, head_dim] to [1, tokens, heads, head_dim]."""
    parts = []
    for bucket in buckets:
        q, k, v = (bucket.gather(one[0].transpose(0, 1)).transpose(1, 2) for one in tensors[:3])
        attended = F.scaled_dot_product_attention(q, k, v, bucket.is_token[:, None, None], scale=scaling)
        parts.append(attended.transpose(1, 2).flatten(0, 1).index_select(0, bucket.tokens))
    return torch.cat(parts)[None], None


class EncoderModel:
    def __init__(self, settings: dict[str, Any], dtype: torch.dtype, device: torch.device) -> None:
        """Builds `module`, with its weights unset. On the meta device it takes no memory."""
        AttentionInterface.register("minisgl_packed", _packed_attention)
        options = {"dtype": dtype, "attn_implementation": "minisgl_packed"}
        try:
            self.config = config = AutoConfig.for_model(**copy.deepcopy(settings))
            with device, no_init_weights():
                if is_classifier(settings):
                    module = AutoModelForSequenceClassification.from_config(config, **options)
                else:
                    module = AutoModel.from_config(config, add_pooling_layer=False, **options)
        except Exception as error:  # transformers raises many kinds
            raise StartupError(f"transformers can't build this encoder: {one_line(error)}") from None
        self.module = module.eval().requires_grad_(False)
        # The MLP before and after its activation; and the residual, with Q, K, V and their padded copies.
        self.activation_bytes = (2 * config.intermediate_size + 12 * config.hidden_size) * dtype.itemsize

    def states(self, token_ids: Tensor, positions: Tensor, types: Tensor, buckets: list[Bucket]) -> Tensor:
        """From three columns of [tokens] to the last layer's states, [tokens, hidden_size]."""
        inputs = {"input_ids": token_ids, "position_ids": positions, "token_type_ids": types}
        output = self.module.base_model(**{name: one[None] for name, one in inputs.items()}, buckets=buckets)
        states: Tensor = output.last_hidden_state[0]
        return states

    def classify(self, states: Tensor) -> Tensor:
        """From each prompt's states, [prompts, length, hidden_size], to its logit, [prompts, 1]."""
        pooler = self.module.base_model.pooler  # RoBERTa has that layer inside its classifier
        logits: Tensor = self.module.classifier(pooler(states) if pooler else states)
        return logits
