"""GLM-4.7-Flash: DeepSeek V3's network, with other defaults."""

from minisgl.core.model_spec import ModelSpec
from minisgl.models.families.deepseek_v3 import deepseek_v3
from minisgl.models.hf_config import HFConfig


def glm4_moe_lite(config: HFConfig) -> ModelSpec:
    routing = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8}
    others = {"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "first_k_dense_replace": 1}
    return deepseek_v3(routing | others | config)
