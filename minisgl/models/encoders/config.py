"""From an encoder's config.json to a `ModelSpec`."""

from minisgl.core import StartupError
from minisgl.core.model_spec import ModelSpec
from minisgl.models.hf_config import HFConfig, count_of, require_usual, size_of

_MODEL_TYPES = ("bert", "roberta", "xlm-roberta")


def is_encoder(config: HFConfig) -> bool:
    return config.get("model_type") in _MODEL_TYPES


def is_classifier(config: HFConfig) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def first_position(config: HFConfig) -> int:
    """RoBERTa's positions start after its pad id."""
    return 0 if config["model_type"] == "bert" else size_of(config, "pad_token_id", 1) + 1


def encoder_spec(config: HFConfig) -> ModelSpec:
    require_usual(config, is_decoder=False, position_embedding_type="absolute", quantization_config=None)
    if config.get("auto_map"):
        raise StartupError("config.json: auto_map names code of the model's own, which minisgl doesn't run")
    labels = config.get("id2label")
    num_labels = len(labels) if isinstance(labels, dict) else count_of(config, "num_labels", 2)
    if is_classifier(config) and num_labels != 1:
        raise StartupError(f"config.json: this classifier has {num_labels} labels, and a reranker has one")
    return ModelSpec(
        vocab_size=count_of(config, "vocab_size", 30522),
        hidden_size=count_of(config, "hidden_size", 768),
        layers=(),
        norm_eps=0,
        max_positions=count_of(config, "max_position_embeddings", 512) - first_position(config),
        tied_embeddings=False,
        stored_dtype=str(config.get("dtype") or config.get("torch_dtype") or "float32"),
        encoder=config,
    )
