"""An EAGLE-3 drafter in plain PyTorch, for training. Its tensors have the names of the original files."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama


class _Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        size, eps, dim = config.hidden_size, config.rms_norm_eps, config.head_dim
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = (
            nn.RMSNorm(size, eps) for _ in range(3)
        )
        heads = {
            "q": config.num_attention_heads,
            "k": config.num_key_value_heads,
            "v": config.num_key_value_heads,
        }
        projections = {f"{name}_proj": nn.Linear(2 * size, n * dim, bias=False) for name, n in heads.items()}
        self.self_attn = nn.ModuleDict(
            projections | {"o_proj": nn.Linear(heads["q"] * dim, size, bias=False)}
        )
        self.mlp, self.head_dim = llama.LlamaMLP(config), dim

    def forward(
        self, embeddings: Tensor, states: Tensor, cos_sin: Any, past: list[tuple[Tensor, Tensor]]
    ) -> Tensor:
        """One level of drafting from every position at once. `past` has the earlier levels' keys and values.

        A token sees the first level up to its position, and of later levels only those of its own chain.
        """
        both = torch.cat([self.input_layernorm(embeddings), self.hidden_norm(states)], dim=-1)
        q, k, v = (
            self.self_attn[f"{name}_proj"](both).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for name in "qkv"
        )
        q, k = llama.apply_rotary_pos_emb(q, k, *cos_sin)
        past.append((k, v))
        own = torch.eye(q.shape[2], dtype=torch.bool)
        mask = torch.cat([torch.ones_like(own).tril(), *[own] * (len(past) - 1)], dim=1)
        keys, values = (torch.cat(column, dim=2) for column in zip(*past, strict=True))
        attended = F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)
        states = states + self.self_attn["o_proj"](attended.transpose(1, 2).flatten(2))
        return states + self.mlp(self.post_attention_layernorm(states))


class Eagle3(nn.Module):
    def __init__(self, config: Any, token_ids: Tensor) -> None:
        """`config` is a Llama's, and `token_ids` are the tokens that its head scores."""
        super().__init__()
        size = config.hidden_size
        self.fc, self.midlayer = nn.Linear(3 * size, size, bias=False), _Layer(config)
        self.norm, self.lm_head = (
            nn.RMSNorm(size, config.rms_norm_eps),
            nn.Linear(size, len(token_ids), bias=False),
        )
        self.rope = llama.LlamaRotaryEmbedding(config)
        self.d2t = nn.Buffer(token_ids - torch.arange(len(token_ids)))

    def forward(self, features: Tensor, embeddings: Tensor, levels: int) -> list[Tensor]:
        """For each level l, the logits of token t + l + 2, if the chain from position t was right so far.

        `features` is [batch, tokens, 3 x hidden_size], and `embeddings` [batch, tokens, hidden_size].
        """
        states, past, logits = self.fc(features), list[tuple[Tensor, Tensor]](), []
        for level in range(levels):
            cos_sin = self.rope(states, level + torch.arange(states.shape[1])[None])
            states = self.midlayer(embeddings.roll(-level - 1, dims=1), states, cos_sin, past)
            logits.append(self.lm_head(self.norm(states)))
        return logits
