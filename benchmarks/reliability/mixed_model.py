"""A tiny hybrid model that reads images and has adapters, for the fault and memory benchmarks."""

import base64
import io
import json
import random
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from PIL import Image
from tokenizers import Tokenizer

from benchmarks.shapes import GatedDelta, Shape, hf_config, word, write_model

_ADAPTERS, _RANK, _PICTURES = ("a", "b", "c"), 4, 50
_SHAPE = Shape(
    hidden_size=32,
    layers=2,
    heads=2,
    kv_heads=1,
    head_dim=16,
    mlp_size=32,
    vocab_size=300,
    gated_delta=GatedDelta(value_heads=2, key_heads=2, head_dim=16, period=2),
)
_MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
}
_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ 'MARKERS' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}"
)


def write(folder: Path) -> list[str]:
    """Writes the model's files, but for its weights, and the adapters. Returns the flags that serve them."""
    # Beside this model's config, transformers would rebuild the tokenizer as Qwen's own.
    write_model(_SHAPE, words := folder / "tokenizer")
    (words / "config.json").unlink()
    tokenizer = Tokenizer.from_file(str(words / "tokenizer.json"))
    tokenizer.add_special_tokens(list(_MARKERS.values()))
    tokenizer.save(str(words / "tokenizer.json"))
    (words / "chat_template.jinja").write_text(_TEMPLATE.replace("MARKERS", "".join(_MARKERS.values())))
    text = hf_config(_SHAPE) | {"vocab_size": tokenizer.get_vocab_size()}
    text["rope_parameters"] |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    tower = {"depth": 1, "num_heads": 2, "patch_size": 4, "num_position_embeddings": 16}
    tower |= dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), _SHAPE.hidden_size)
    config = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"}
    config |= {"text_config": text, "vision_config": tower}
    config |= {key: tokenizer.token_to_id(marker) for key, marker in _MARKERS.items()}
    pixels = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2048}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    for seed, name in enumerate(_ADAPTERS):
        _write_adapter(folder / name, np.random.default_rng(seed))
    modules = [f"{name}={folder / name}" for name in _ADAPTERS]
    return [
        "--tokenizer",
        str(words),
        "--served-model-name",
        "base",
        "--max-loras",
        "2",
        "--lora-modules",
        *modules,
    ]


def as_chat(body: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    """Turns a completion's body into a chat's, which may have pictures and an adapter."""
    parts = [_picture(rng.randrange(_PICTURES)) for _ in range(rng.choice([0, 0, 1, 2]))]
    parts.insert(rng.randint(0, len(parts)), {"type": "text", "text": " ".join(map(word, body["prompt"]))})
    chat = {"model": rng.choice(["base", *_ADAPTERS]), "messages": [{"role": "user", "content": parts}]}
    return {key: value for key, value in body.items() if key != "prompt"} | chat


def _write_adapter(folder: Path, rng: np.random.Generator) -> None:
    shapes, factors = {"A": (_RANK, _SHAPE.mlp_size), "B": (_SHAPE.hidden_size, _RANK)}, {}
    for layer in range(_SHAPE.layers):
        for name, shape in shapes.items():
            key = f"base_model.model.model.layers.{layer}.mlp.down_proj.lora_{name}.weight"
            factors[key] = 0.2 * rng.standard_normal(shape, np.float32)
    folder.mkdir()
    safetensors.numpy.save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": _RANK}))


def _picture(seed: int) -> dict[str, Any]:
    rng = random.Random(seed)
    width, height = rng.randint(16, 64), rng.randint(16, 64)
    Image.frombytes("RGB", (width, height), rng.randbytes(3 * width * height)).save(
        file := io.BytesIO(), "PNG"
    )
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
