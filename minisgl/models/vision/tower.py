"""Vision towers, from transformers' own modules. Each turns one image into rows of the decoder's width.

Attributes are named as the checkpoints name their tensors. A tower is whole on every rank.
"""

import copy
import importlib
from collections.abc import Callable, Mapping
from types import MappingProxyType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel
from transformers.initialization import no_init_weights

from minisgl.core import StartupError
from minisgl.core.errors import one_line
from minisgl.core.model_spec import VisionSpec

# In units of a patch's hidden state in float32: the residual, Q, K and V, and rope's copies of two of them.
_FLOAT_COPIES = 12


class Tower(nn.Module):
    """`forward` takes an image's inputs, and returns [tokens, 1 + deepstack layers, hidden_size]."""

    patch_bytes: int  # the activations of one patch, at their peak


class _Qwen(Tower):
    def __init__(self, config: Any, source: ModuleType, options: dict[str, Any]) -> None:
        super().__init__()
        self.visual = getattr(source, _QWEN_CLASSES[config.model_type])._from_config(
            config.vision_config, **options
        )

    def forward(self, pixel_values: Tensor, image_grid_thw: Tensor) -> Tensor:
        encoded = self.visual(pixel_values, grid_thw=image_grid_thw)
        return torch.stack([encoded.pooler_output, *(encoded.get("deepstack_features") or ())], dim=1)


class _Gemma3(Tower):
    def __init__(self, config: Any, source: ModuleType, options: dict[str, Any]) -> None:
        super().__init__()
        self.vision_tower = AutoModel.from_config(config.vision_config, **options)
        self.multi_modal_projector = source.Gemma3MultiModalProjector(config).to(options["dtype"])

    def forward(self, pixel_values: Tensor) -> Tensor:
        rows: Tensor = self.multi_modal_projector(self.vision_tower(pixel_values).last_hidden_state)
        return rows.transpose(0, 1)


class _Gemma4(Tower):
    def __init__(self, config: Any, source: ModuleType, options: dict[str, Any]) -> None:
        super().__init__()
        self.vision_tower = AutoModel.from_config(config.vision_config, **options)
        embedder = source.Gemma4MultimodalEmbedder(config.vision_config, config.text_config)
        self.embed_vision = embedder.to(options["dtype"])

    def forward(self, pixel_values: Tensor, image_position_ids: Tensor) -> Tensor:
        encoded = self.vision_tower(pixel_values=pixel_values, pixel_position_ids=image_position_ids)
        rows: Tensor = self.embed_vision(encoded.last_hidden_state)
        return rows[:, None]


class _SmolVLM(Tower):
    def __init__(self, config: Any, source: ModuleType, options: dict[str, Any]) -> None:
        super().__init__()
        prefix = "Idefics3" if config.model_type == "idefics3" else "SmolVLM"
        self.vision_model = getattr(source, f"{prefix}VisionTransformer")._from_config(
            config.vision_config, **options
        )
        self.connector = getattr(source, f"{prefix}Connector")(config).to(options["dtype"])

    def forward(self, pixel_values: Tensor) -> Tensor:
        rows: Tensor = self.connector(self.vision_model(pixel_values).last_hidden_state)
        return rows.transpose(0, 1)


_QWEN_CLASSES = MappingProxyType(
    {
        "qwen2_5_vl": "Qwen2_5_VisionTransformerPretrainedModel",
        "qwen3_vl": "Qwen3VLVisionModel",
        "qwen3_vl_moe": "Qwen3VLMoeVisionModel",
        "qwen3_5": "Qwen3_5VisionModel",
        "qwen3_5_moe": "Qwen3_5MoeVisionModel",
    }
)
_TOWERS: Mapping[str, Callable[..., Tower]] = MappingProxyType(
    dict.fromkeys(_QWEN_CLASSES, _Qwen)
    | {"gemma3": _Gemma3, "gemma4": _Gemma4, "idefics3": _SmolVLM, "smolvlm": _SmolVLM}
)


def build_tower(spec: VisionSpec, dtype: torch.dtype, device: torch.device) -> Tower:
    """Builds the tower, with its weights unset. On the meta device it takes no memory."""
    name, settings = spec.model_type, copy.deepcopy(spec.config)
    settings.pop("quantization_config", None)
    source = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    try:
        config = AutoConfig.for_model(**settings)
        # Named here, because config.json could name a kernel on the hub.
        options = {"dtype": dtype, "attn_implementation": "sdpa"}
        with device, no_init_weights():
            tower = _TOWERS[name](config, source, options)
    except Exception as error:  # transformers raises many kinds
        raise StartupError(f"transformers can't build the vision tower: {one_line(error)}") from None
    sizes = config.vision_config
    floats = 3 * sizes.intermediate_size * dtype.itemsize + 4 * _FLOAT_COPIES * sizes.hidden_size
    tower.patch_bytes = floats + 32 * 3 * sizes.patch_size**2  # and the pixels, as indices and as floats
    return tower.to(device).eval().requires_grad_(False)
