"""DeepSeek V3, R1 and V3.2, and Kimi K2: latent attention, and experts that are routed in groups."""

from minisgl.core.model_spec import ModelSpec
from minisgl.models.hf_config import HFConfig, model_of, require_usual
from minisgl.models.latent_config import latent_layers, sparse_latent_layers
from minisgl.models.routed_config import mtp_layers, routed_mlps


def deepseek_v3(config: HFConfig) -> ModelSpec:
    config = {"n_group": 8, "topk_group": 4} | config
    require_usual(config, index_topk=None)
    return model_of(config, latent_layers(config), routed_mlps(config), skipped_modules=mtp_layers(config))


def deepseek_v32(config: HFConfig) -> ModelSpec:
    """Its indexer rotates halves, although its attention rotates adjacent pairs."""
    config = {"n_group": 8, "topk_group": 4} | config
    require_usual(config, mlp_bias=False)
    mixers = sparse_latent_layers(config, indexer_heads=64, adjacent=False)
    return model_of(config, mixers, routed_mlps(config), skipped_modules=mtp_layers(config))
