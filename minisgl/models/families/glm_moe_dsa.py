"""GLM-5.2: sparse latent attention, and routed experts beside a shared one."""

from minisgl.core.model_spec import ModelSpec
from minisgl.models.hf_config import HFConfig, model_of
from minisgl.models.latent_config import sparse_latent_layers
from minisgl.models.routed_config import mtp_layers, routed_mlps


def glm_moe_dsa(config: HFConfig) -> ModelSpec:
    config = {"max_position_embeddings": 202752, "rms_norm_eps": 1e-5} | config
    mixers = sparse_latent_layers(config, indexer_heads=32, adjacent=True)
    return model_of(config, mixers, routed_mlps(config), skipped_modules=mtp_layers(config))
