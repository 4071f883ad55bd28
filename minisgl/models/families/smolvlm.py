"""SmolVLM and Idefics3: a Llama beside a vision tower."""

from msgspec.structs import replace

from minisgl.core.model_spec import ModelSpec
from minisgl.models.families.llama import llama
from minisgl.models.hf_config import HFConfig, require_one_of


def smolvlm(config: HFConfig) -> ModelSpec:
    require_one_of(config, "model_type", "llama")  # of `text_config`
    renames, skipped = (("model.", "model.text_model."),), ("vision_model", "connector")
    return replace(llama(config), renames=renames, skipped_modules=skipped)
