"""MiniMax-M2: norms over whole projections, partial rope, and experts that a sigmoid chooses."""

from minisgl.core.model_spec import ModelSpec
from minisgl.models.hf_config import (
    HFConfig,
    attention_layers,
    count_of,
    experts_of,
    head_dim_of,
    model_of,
    require_usual,
    rotary_fraction,
)

_RENAMES = (
    ("mlp.gate.e_score", "mlp.e_score"),
    (".mlp.", ".block_sparse_moe."),
    ("gate_proj", "w1"),
    ("up_proj", "w3"),
    ("down_proj", "w2"),
)


def minimax_m2(config: HFConfig) -> ModelSpec:
    config = {"max_position_embeddings": 196608, "rope_theta": 5e6, "head_dim": 128} | config
    require_usual(config, use_qk_norm=True, qk_norm_type="per_layer", sliding_window=None)
    require_usual(config, scoring_func="sigmoid", use_routing_bias=True, shared_intermediate_size=0)
    # Published configs give the rotary size, and transformers saves a fraction.
    rotary_size = count_of(config, "rotary_dim", int(rotary_fraction(config) * head_dim_of(config)))
    mixers = attention_layers(config, rotary_size=rotary_size, qk_norm="projection")
    experts = experts_of(config, "num_local_experts", "intermediate_size", renormalise=True, sigmoid=True)
    return model_of(config, mixers, [experts] * len(mixers), renames=_RENAMES)
