"""Scores our sequences with transformers."""

import copy
import gc
import json
import logging
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil
import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
)

from minisgl.check.dequantised import dequantised_state
from minisgl.check.served import Scored
from minisgl.checkpoint.folder import CONFIG, read_json
from minisgl.checkpoint.overrides import with_overrides
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.core.errors import one_line
from minisgl.core.model_spec import Checkpoint
from minisgl.models.wrapped_config import TEXT_CONFIG, unwrapped

logger = logging.getLogger(__name__)

_LOGIT_ROWS = 256  # positions whose logits exist at once
_WEIGHTS_SHARE = 0.8  # of a device's free memory; activations need the rest


class NoReference(Exception):
    """transformers can't run this checkpoint. The message says why."""


class Scores(NamedTuple):
    """transformers' results for the scored tokens of some sequences. Each is [tokens]."""

    logprobs: Tensor
    best_tokens: Tensor
    best_logprobs: Tensor
    logprobs_of_choices: Tensor  # [tokens, candidates], for the best tokens of other runs


class Reference(NamedTuple):
    dtype: str
    scores: Scores  # its candidates are our best tokens, and then those of `own`
    own: Scores | None  # transformers at the served dtype, where the reference is more exact than that
    unread_format: str = ""  # why transformers did not read the quantised weights itself, if it got ours


def run_reference(
    checkpoint: Checkpoint, sequences: list[Scored], served_dtype: str, gpus: list[int]
) -> Reference:
    """Score in float32 if it fits, and at the served dtype. With no `gpus`, on the CPU.

    Where transformers can't read a quantised checkpoint, it gets the weights as we dequantise them.
    """
    try:
        return _run(checkpoint, sequences, served_dtype, gpus, dequantised=False)
    except NoReference as error:
        if not (quantisation := checkpoint.spec.quantisation) or quantisation.on_load:
            raise
        reason = str(error)
    return _run(checkpoint, sequences, served_dtype, gpus, dequantised=True)._replace(unread_format=reason)


def _run(
    checkpoint: Checkpoint, sequences: list[Scored], served_dtype: str, gpus: list[int], dequantised: bool
) -> Reference:
    choices = [torch.tensor([token for sequence in sequences for token in sequence.best_tokens])]
    try:
        loader = _Loader(checkpoint, served_dtype, gpus, dequantised)
        own = _score(loader, served_dtype, sequences, choices)
        reference = Reference(served_dtype, own, None)
        if served_dtype != "float32" and loader.fits_in_float32():
            try:
                exact = _score(loader, "float32", sequences, [*choices, own.best_tokens])
                reference = Reference("float32", exact, own)
            except torch.OutOfMemoryError:
                logger.warning("transformers ran out of memory in float32")
    except Exception as error:  # transformers and its quantisation libraries raise many kinds
        raise NoReference(one_line(error)) from None
    if not reference.scores.logprobs.isfinite().all():
        raise NoReference(f"its logprobs in {reference.dtype} are not all finite")
    return reference


class _Loader:
    """Loads the checkpoint with transformers' own classes. No code of the checkpoint's or the hub's runs."""

    def __init__(self, checkpoint: Checkpoint, served_dtype: str, gpus: list[int], dequantised: bool) -> None:
        self.folder, self.gpus = checkpoint.folder, gpus
        self.config = _read_config(checkpoint, dequantised)
        is_causal_lm = type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        self.auto_class: Any = AutoModelForCausalLM if is_causal_lm else AutoModelForImageTextToText
        self.state = dequantised_state(WeightFiles(checkpoint)) if dequantised else None
        stored = checkpoint.spec.quantisation
        self.is_quantised = bool(stored and not stored.on_load and not dequantised)
        if self.is_quantised:
            _ask_to_dequantise(getattr(self.config, "quantization_config", {}), checkpoint, served_dtype)
        # Named here, because config.json could name kernels on the hub.
        self.options = {
            "trust_remote_code": False,
            "attn_implementation": "eager",
            "experts_implementation": "eager",
        }
        with torch.device("meta"):
            weightless = self.auto_class.from_config(copy.deepcopy(self.config), **self.options)
        if dequantised:  # an auto class needs a folder
            self.auto_class, self.config = type(weightless), weightless.config
        self.num_weights = weightless.num_parameters()
        # SDPA needs less memory, but has no cap on attention logits.
        cap = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        if weightless._supports_sdpa and not cap:
            self.options["attn_implementation"] = "sdpa"

    def fits_in_float32(self) -> bool:
        room = self._room()
        return 4 * self.num_weights <= (sum(room[gpu] for gpu in self.gpus) if self.gpus else room["cpu"])

    def load(self, dtype: str) -> Any:
        """Onto the first GPU if it fits there; else over all of them, with the rest in the host's memory."""
        room, size = self._room(), getattr(torch, dtype).itemsize * self.num_weights
        if size > sum(room.values()) / _WEIGHTS_SHARE:
            raise NoReference(f"{self.num_weights:,} weights in {dtype} don't fit in this machine's memory")
        # A device map needs accelerate, so a plain model that fits goes through the host's memory instead.
        mapped = self.gpus and (self.is_quantised or size > min(room[self.gpus[0]], room["cpu"]))
        model, report = self.auto_class.from_pretrained(
            None if self.state else self.folder,
            state_dict=self.state,
            config=copy.deepcopy(self.config),
            generation_config=GenerationConfig(),
            dtype=getattr(torch, dtype),
            local_files_only=True,
            use_safetensors=True,
            output_loading_info=True,
            **self.options,
            **({"device_map": "auto", "max_memory": room} if mapped else {}),
        )
        if missing := sorted(report["missing_keys"]):
            raise NoReference(f"it would fill {len(missing)} tensor(s) at random, such as {missing[0]}")
        return model.to(f"cuda:{self.gpus[0]}") if self.gpus and not mapped else model

    def _room(self) -> dict[int | str, int]:
        """The bytes of weights that each device can take, once the last model is freed."""
        gc.collect()
        torch.cuda.empty_cache()
        free: dict[int | str, int] = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in self.gpus}
        free["cpu"] = psutil.virtual_memory().available
        return {device: int(size * _WEIGHTS_SHARE) for device, size in free.items()}


def _read_config(checkpoint: Checkpoint, dequantised: bool) -> Any:
    """With --hf-overrides in the file, since transformers derives other settings as it reads one."""
    settings = with_overrides(read_json(Path(checkpoint.folder, CONFIG)), checkpoint.hf_overrides)
    if text := settings.get(TEXT_CONFIG):
        # transformers seeks the quantisation only outside, and for a text model the tied head only inside.
        ours = unwrapped(settings)
        text.pop("quantization_config", None)
        if "quantization_config" in ours:
            settings["quantization_config"] = ours["quantization_config"]
        if "tie_word_embeddings" in ours:
            text["tie_word_embeddings"] = ours["tie_word_embeddings"]
    if settings.get("model_type") == "kimi_k2":  # transformers knows it only by the name of its architecture
        settings["model_type"] = "deepseek_v3"
    if dequantised:
        settings.pop("quantization_config", None)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(settings))
        try:
            return AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:
            raise NoReference(one_line(error).replace(folder, checkpoint.folder)) from None


def _ask_to_dequantise(quantisation: dict[str, Any], checkpoint: Checkpoint, served_dtype: str) -> None:
    """Edit `quantization_config` so that transformers widens the weights, or raise NoReference if it can't.

    Left alone, it would fetch kernels from the hub, round activations, or read packed weights as numbers.
    """
    method = (quantisation or {}).get("quant_method", "modelopt")
    if method == "fp8" and (block := quantisation.get("weight_block_size")):
        _require_whole_blocks(checkpoint, block)
        quantisation["dequantize"] = True
    elif method == "mxfp4" or (method == "fp8" and _has_tensor_scales(checkpoint)):
        quantisation["dequantize"] = True
    elif method == "compressed-tensors":
        group, *others = quantisation["config_groups"].values()
        if others:
            raise NoReference("it would read every layer by one of the config's groups")
        if checkpoint.spec.has_experts:
            raise NoReference("it can't be relied on to widen this format's experts")
        if served_dtype != "bfloat16":
            raise NoReference("it may round the weights to bfloat16")
        group["input_activations"] = None
        quantisation.update(run_compressed=False, kv_cache_scheme=None)
    else:
        raise NoReference(f"it can't dequantise this kind of {method!r} checkpoint")


def _has_tensor_scales(checkpoint: Checkpoint) -> bool:
    """Whether each FP8 matrix has one scale, under the name that transformers reads, as in Ministral 3."""
    headers = WeightFiles(checkpoint).headers
    scales = [headers.get(f"{name}_scale_inv") for name, (dtype, _) in headers.items() if dtype == "F8_E4M3"]
    return not checkpoint.spec.has_experts and all(scale and scale[1] == () for scale in scales)


def _require_whole_blocks(checkpoint: Checkpoint, block: list[int]) -> None:
    """transformers spreads FP8 scales evenly over a matrix, which is wrong if its last block is partial."""
    for name, (dtype, shape) in WeightFiles(checkpoint).headers.items():
        sides = zip(reversed(shape), reversed(block), strict=False)
        if dtype == "F8_E4M3" and any(length > side and length % side for length, side in sides):
            raise NoReference(
                f"it would misread {name}, whose shape {list(shape)} ends in a partial FP8 block"
            )


def _score(loader: _Loader, dtype: str, sequences: list[Scored], choices: list[Tensor]) -> Scores:
    logger.info("Scoring with transformers in %s", dtype)
    model = loader.load(dtype)
    candidates = torch.stack(choices, dim=1).split([len(sequence.logprobs) for sequence in sequences])
    parts = [
        part
        for sequence, tokens in zip(sequences, candidates, strict=True)
        for part in _score_sequence(model, sequence.tokens, tokens)
    ]
    return Scores(*(torch.cat(column) for column in zip(*parts, strict=True)))


@torch.inference_mode()
def _score_sequence(model: Any, tokens: list[int], candidates: Tensor) -> list[Scores]:
    """Score the last `len(candidates)` tokens, in one pass with no KV cache.

    The layers run once. The model is then called for each slice of positions with their output replayed,
    so that only its head runs, with whatever scale or cap the family gives its logits.
    """
    ids = torch.tensor(tokens)
    inputs = ids[None, :-1].to("cpu" if model.device.type == "meta" else model.device)
    positions = torch.arange(len(ids) - 1 - len(candidates), len(ids) - 1)
    outputs, parts = [], []
    with model.base_model.register_forward_hook(lambda _, __, output: outputs.append(output)):
        # Given a count, Gemma 4 would run its KV-sharing layers on only that many tokens.
        model(inputs, use_cache=False, logits_to_keep=[0])
    with mock.patch.object(model.base_model, "forward", lambda *_, **__: outputs[0]):
        for rows, choices in zip(positions.split(_LOGIT_ROWS), candidates.split(_LOGIT_ROWS), strict=True):
            # A list, unlike a tensor, can index the states on whichever device they are.
            logits = model(inputs, use_cache=False, logits_to_keep=rows.tolist()).logits[0]
            logprobs = logits.float().log_softmax(-1).cpu()
            best = logprobs.max(-1)
            actual = logprobs.gather(1, ids[rows + 1, None])[:, 0]
            parts.append(Scores(actual, best.indices, best.values, logprobs.gather(1, choices)))
    return parts
