"""Decides whether a model embeds, scores or generates, from sentence-transformers' files and the flags."""

from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from minisgl.checkpoint.folder import (
    CONFIG,
    MODULES,
    SENTENCE_BERT_CONFIG,
    SENTENCE_CONFIG,
    SINGLE_FILE,
    TOKENIZER_CONFIG,
    read_json,
    read_optional_json,
)
from minisgl.config import Config, flag_name
from minisgl.core import StartupError
from minisgl.core.errors import one_line
from minisgl.core.model_spec import Count, ModelSpec
from minisgl.core.pooling import DenseSpec, PoolingMode, PoolingSpec
from minisgl.models.encoders.config import is_classifier
from minisgl.models.hf_config import HFConfig

Settings = TypeVar("Settings")

# Older files have a switch for each mode, whose results are concatenated in this order.
_SWITCHES: tuple[tuple[str, PoolingMode], ...] = (
    ("cls_token", "cls"),
    ("max_tokens", "max"),
    ("mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("weightedmean_tokens", "weightedmean"),
    ("lasttoken", "lasttoken"),
)
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


class _Module(Struct):
    path: str
    type: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]  # the import paths differ between versions


class _Pooling(Struct):
    pooling_mode: PoolingMode | list[PoolingMode] | None = None
    include_prompt: bool = True


class _Dense(Struct):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: Literal[False] = False


class _LogitScore(Struct):
    true_token_id: int
    false_token_id: int


class _Model(Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Count | None = None
    activation_fn: str | None = None


class _Text(Struct):
    max_seq_length: Count | None = None
    do_lower_case: bool = False


def module_files(folder: Path) -> list[str]:
    """The files in subfolders that modules.json calls for."""
    names = {"Pooling": [CONFIG], "LogitScore": [CONFIG], "Dense": [CONFIG, SINGLE_FILE]}
    return [f"{module.path}/{name}" for module in _modules(folder) for name in names.get(module.kind, ())]


def as_causal_lm(settings: HFConfig, folder: Path, config: Config) -> HFConfig:
    """Names a decoder that was saved without its head, or relabelled as vLLM's reranker, as a plain one."""
    if not isinstance(named := settings.get("architectures"), list):
        return settings
    if settings.get("classifier_from_token"):
        named = [str(name).replace("ForSequenceClassification", "ForCausalLM") for name in named]
    elif config.chosen_task not in ("auto", "generate") or (folder / MODULES).exists():
        named = [f"{name[:-5]}ForCausalLM" if str(name).endswith("Model") else name for name in named]
    return settings | {"architectures": named}


def with_pooling(spec: ModelSpec, settings: HFConfig, folder: Path, config: Config) -> ModelSpec:
    """Adds the `PoolingSpec`, if the model is served for vectors or scores."""
    wanted = config.chosen_task
    modules = [] if wanted == "generate" else _modules(folder)
    kinds = {module.kind for module in modules}
    scores = "LogitScore" in kinds or bool(settings.get("classifier_from_token"))
    if spec.encoder:
        task = "score" if is_classifier(settings) else "embed"
        if wanted not in ("auto", "pooling", task):
            raise StartupError(f"this encoder can't {wanted}: it serves --task {task}")
    elif wanted == "generate" or (wanted == "auto" and not scores and "Pooling" not in kinds):
        return spec
    else:
        task = wanted if wanted in ("embed", "score") else "score" if scores else "embed"

    model = _read(folder / SENTENCE_CONFIG, _Model) if modules else _Model()
    text = _read(folder / SENTENCE_BERT_CONFIG, _Text) if modules else _Text()
    prompts = {name: prompt or "" for name, prompt in (model.prompts or {}).items()}
    if model.default_prompt_name not in (None, *prompts):
        raise StartupError(f"{folder / SENTENCE_CONFIG}: default_prompt_name is not one of its prompts")
    pooling = PoolingSpec(
        task="embed",
        prompts=prompts,
        default_prompt_name=model.default_prompt_name,
        lower_case=text.do_lower_case,
    )
    if task == "embed":
        pooling = _embedding(replace(pooling, dimensions=model.truncate_dim), spec, modules, folder)
    else:
        generates = wanted == "auto" and not spec.encoder
        pooling = _scoring(
            replace(pooling, task="score", generates=generates), settings, model, modules, folder
        )
    if pooling.generates:
        return replace(spec, pooling=pooling)
    _refuse_flags(spec, config)
    longest = text.max_seq_length or read_optional_json(folder / TOKENIZER_CONFIG).get("model_max_length")
    if isinstance(longest, int) and not config.max_seq_len_override:
        spec = replace(spec, max_positions=max(1, min(longest, spec.max_positions)))
    return replace(spec, pooling=pooling)


def _embedding(pooling: PoolingSpec, spec: ModelSpec, modules: list[_Module], folder: Path) -> PoolingSpec:
    """Without files that say otherwise: an encoder's mean, or a decoder's last token at length 1."""
    kinds = [module.kind for module in modules]
    if set(kinds) <= {"Transformer"}:
        mode: PoolingMode = "mean" if spec.encoder else "lasttoken"
        return replace(pooling, modes=(mode,), normalise=not spec.encoder, size=spec.hidden_size)
    normalise = kinds[-1] == "Normalize"
    if kinds != ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense"), *["Normalize"] * normalise]:
        raise StartupError(
            f"{folder / MODULES} lists {', '.join(kinds)}; minisgl runs Transformer and Pooling, "
            "then any Dense, then Normalize"
        )
    path = folder / modules[1].path / CONFIG
    stored, given = read_json(path), _read(path, _Pooling)
    modes = given.pooling_mode or [mode for name, mode in _SWITCHES if stored.get(f"pooling_mode_{name}")]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if not spec.encoder and modes != ["lasttoken"]:
        message = f"{path} asks for {', '.join(modes)}, but a decoder is pooled only by lasttoken"
        raise StartupError(f"{message}; --runner generate serves it as a language model")
    size, layers = len(modes) * spec.hidden_size, []
    for module in modules[2 : len(modules) - normalise]:
        dense = _read(path := folder / module.path / CONFIG, _Dense)
        if dense.in_features != size:
            raise StartupError(f"{path}: in_features must be {size}")
        activation, size = _activation(dense.activation_function, path, _ACTIVATIONS), dense.out_features
        layers.append(
            DenseSpec(f"{module.path}/{SINGLE_FILE}", dense.in_features, size, dense.bias, activation)
        )
    return replace(
        pooling,
        size=size,
        modes=tuple(modes),
        include_prompt=given.include_prompt,
        dense=tuple(layers),
        normalise=normalise,
    )


def _scoring(
    pooling: PoolingSpec, settings: HFConfig, model: _Model, modules: list[_Module], folder: Path
) -> PoolingSpec:
    labels: Any = settings.get("classifier_from_token") or ["no", "yes"]
    for module in modules:
        if module.kind == "LogitScore":
            ids = _read(folder / module.path / CONFIG, _LogitScore)
            labels = [ids.false_token_id, ids.true_token_id]
        elif module.kind != "Transformer":
            raise StartupError(f"{folder / MODULES} lists {module.kind}, which a reranker can't have here")
    if not (
        isinstance(labels, list) and len(labels) == 2 and all(isinstance(one, str | int) for one in labels)
    ):
        raise StartupError('config.json: classifier_from_token must be two tokens, as in ["no", "yes"]')
    nested = settings.get("sentence_transformers")
    named = model.activation_fn or (isinstance(nested, dict) and nested.get("activation_fn"))
    named = named or settings.get("sbert_ce_default_activation_function") or "Sigmoid"
    activation = _activation(str(named), folder, ("Identity", "Sigmoid"))
    return replace(pooling, labels=tuple(labels), sigmoid=activation == "Sigmoid")


def _refuse_flags(spec: ModelSpec, config: Config) -> None:
    for name in ("shell", "speculative_algorithm", "enable_lora"):
        if getattr(config, name):
            raise StartupError(
                f"{flag_name(name)} needs a model that generates text, and this one gives vectors or scores"
            )
    if not spec.encoder:
        return
    if config.tensor_parallel_size > 1 or config.quantization or config.deterministic:
        raise StartupError(
            "an encoder such as BERT takes no --tensor-parallel-size, --quantization or --deterministic"
        )
    if (config.max_seq_len_override or 0) > spec.max_positions:
        raise StartupError(f"--max-seq-len-override: this encoder has only {spec.max_positions} positions")


def _activation(name: str, source: Path, known: tuple[str, ...]) -> str:
    if (short := name.rpartition(".")[2]) not in known:
        raise StartupError(f"{source}: the activation {name!r} is not one of {', '.join(known)}")
    return short


def _modules(folder: Path) -> list[_Module]:
    if not (path := folder / MODULES).exists():
        return []
    try:
        modules = msgspec.json.decode(path.read_bytes().decode("utf-8-sig"), type=list[_Module])
    except (OSError, ValueError) as error:
        raise StartupError(f"can't read {path}: {one_line(error)}") from None
    if any(Path(module.path).is_absolute() or ".." in Path(module.path).parts for module in modules):
        raise StartupError(f"{path} has a path that leads out of its folder")
    return modules


def _read(path: Path, kind: type[Settings]) -> Settings:
    try:
        return msgspec.convert(read_optional_json(path), kind, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path}: {error}") from None
