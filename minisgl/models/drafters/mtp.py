"""Multi-token prediction (MTP): one more decoder layer, which a checkpoint ships beside its model."""

import torch
from torch import Tensor

from minisgl.core.model_spec import ModelSpec
from minisgl.layers.linear import ReplicatedLinear
from minisgl.layers.norm import RMSNorm
from minisgl.layers.weights import Runtime
from minisgl.models.decoder import Block, Decoder
from minisgl.models.drafters.drafter import Drafter


class Mtp(Drafter):
    target_norm: RMSNorm

    def __init__(self, spec: ModelSpec, runtime: Runtime, target: Decoder) -> None:
        if spec.drafter and spec.drafter.kind == "qwen_mtp":
            block, prefix = "mtp.layers.0", "mtp"
            *norms, projection = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"
        else:
            block = prefix = f"model.layers.{len(target.blocks)}"
            *norms, projection = "enorm", "hnorm", "shared_head.norm", "eh_proj"
        super().__init__(spec, runtime, [Block(block, spec.layers[0], spec, runtime)])
        size = spec.hidden_size
        self.embedding_norm, self.state_norm, self.norm = (
            RMSNorm(f"{prefix}.{name}", size, spec.norm_eps, runtime, spec.norm_offset) for name in norms
        )
        self.projection = ReplicatedLinear(f"{prefix}.{projection}", 2 * size, size, runtime)
        for name, module in (
            ("embedding", target.embedding),
            ("head", target.head),
            ("target_norm", target.norm),
        ):
            self.borrow(name, module)

    def _reduce(self, features: Tensor) -> Tensor:
        return self.normed(self.target_norm, features)

    def _combine(self, embeddings: Tensor, states: Tensor) -> Tensor:
        halves = self.normed(self.embedding_norm, embeddings), self.normed(self.state_norm, states)
        return self.projection(torch.cat(halves, dim=1))
