"""What a checkpoint's folder holds."""

import json
from pathlib import Path
from typing import Any

from minisgl.core import StartupError
from minisgl.core.errors import one_line

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# All that we or transformers' tokenizers read, apart from the weights.
SMALL_FILES = (
    *TOKENIZER_FILES,
    *TOKENIZER_SETTINGS,
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
    INDEX,
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"can't read {path}: {one_line(error)}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def weight_files(folder: Path) -> list[str]:
    """The files that make up the model, present or not. Other safetensors files beside them don't count."""
    if not (folder / INDEX).exists():
        return [SINGLE_FILE]
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise StartupError(f"{folder / INDEX} has no weight_map from tensors to files")
    return sorted(set(weight_map.values()))


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZER_FILES)
