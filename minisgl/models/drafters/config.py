"""The specs of MTP and EAGLE-3, and the checks that a drafter was made for the model."""

import msgspec
from msgspec.structs import replace

from minisgl.core import StartupError
from minisgl.core.model_spec import DrafterSpec, GatedDeltaSpec, LatentSpec, ModelSpec
from minisgl.models.families import model_spec
from minisgl.models.hf_config import HFConfig, count_of, require_one_of, switch_of

_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_TAPS = "eagle_aux_hidden_state_layer_ids"


def mtp_spec(target: ModelSpec) -> ModelSpec:
    """The first MTP layer, which drafts every token. It is like the model's last layer that attends."""
    count = len(target.layers)
    # A family names its MTP layers among the modules that plain decoding leaves out.
    if "mtp" not in target.skipped_modules and f"layers.{count}" not in target.skipped_modules:
        raise StartupError("--speculative-algorithm mtp: this model has no layer for multi-token prediction")
    attending = [one.mixer for one in target.layers if not isinstance(one.mixer, GatedDeltaSpec)]
    # Of latent layers, only the first is sure to have an indexer of its own.
    mixer = attending[0 if isinstance(attending[0], LatentSpec) else -1]
    drafter = DrafterSpec(
        kind="qwen_mtp" if "mtp" in target.skipped_modules else "mtp",
        taps=(count,),
        target_size=target.hidden_size,
        norm_output=True,
    )
    layers, others = (replace(target.layers[-1], mixer=mixer),), ("model", "lm_head", *target.skipped_modules)
    return replace(target, layers=layers, drafter=drafter, vision=None, pooling=None, skipped_modules=others)


def is_drafter(config: HFConfig) -> bool:
    return bool(config.keys() & {"speculators_model_type", "draft_vocab_size"}) or "Eagle3" in str(
        config.get("architectures")
    )


def eagle3_spec(config: HFConfig) -> ModelSpec:
    """From the config of the original files, or from that of the `speculators` library."""
    require_one_of(config, "speculators_model_type", "eagle3")
    layers = config.get("transformer_layer_config") or config
    try:
        require_one_of(layers, "model_type", "llama", "qwen3")
        nested = config.get("eagle_config") or {}
        # The nested key counts layers' outputs, and the other their inputs.
        taps = config.get(_TAPS) or [layer + 1 for layer in nested.get(_TAPS) or ()]
        taps = msgspec.convert(taps, tuple[int, ...])
    except (AttributeError, TypeError, msgspec.ValidationError) as error:
        raise StartupError(f"config.json has a bad value: {error}") from None
    if nested.get("use_aux_hidden_state") is False:
        raise StartupError("config.json: use_aux_hidden_state false is not supported")
    family = "Qwen3ForCausalLM" if layers.get("model_type") == "qwen3" else "LlamaForCausalLM"
    stored = {key: config[key] for key in ("dtype", "torch_dtype", "quantization_config") if key in config}
    spec = model_spec(layers | stored | {"architectures": [family], "tie_word_embeddings": False})
    drafter = DrafterSpec(
        kind="eagle3",
        taps=taps,
        target_size=count_of(config, "target_hidden_size", spec.hidden_size),
        head_size=count_of(config, "draft_vocab_size", spec.vocab_size),
        **{name: switch_of(config, name) for name in _SWITCHES},
    )
    return replace(spec, drafter=drafter, skipped_modules=("d2t", "t2d", "verifier_norm", "verifier_lm_head"))


def paired(draft: ModelSpec, target: ModelSpec) -> ModelSpec:
    """Decides which of the model's layers an EAGLE-3 drafter reads. Refuses one for another model."""
    drafter, count = draft.drafter, len(target.layers)
    assert drafter
    if drafter.target_size != target.hidden_size:
        raise StartupError(
            f"it is for a hidden size of {drafter.target_size}, and the model's is {target.hidden_size}"
        )
    taps = drafter.taps or (2, count // 2, count - 3)
    if len(set(taps)) < len(taps) or not all(0 <= layer <= count for layer in taps):
        raise StartupError(f"it reads the layers {list(taps)}, and this model has {count}")
    return replace(draft, drafter=replace(drafter, taps=taps))
