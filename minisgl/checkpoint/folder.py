"""The names of a checkpoint's files, and readers for its JSON files and its shard index."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from minisgl.core import StartupError
from minisgl.core.errors import one_line

CONFIG, SINGLE_FILE = "config.json", "model.safetensors"
PARAMS, CONSOLIDATED, TEKKEN = "params.json", "consolidated.safetensors", "tekken.json"  # Mistral's own
GENERATION, TEMPLATE = "generation_config.json", "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"  # where older models for images keep theirs
PROCESSOR, PREPROCESSOR = "processor_config.json", "preprocessor_config.json"  # the newer place comes first
TOKENIZER_CONFIG = "tokenizer_config.json"
# sentence-transformers' own
MODULES, SENTENCE_CONFIG = "modules.json", "config_sentence_transformers.json"
SENTENCE_BERT_CONFIG = "sentence_bert_config.json"
POOLING_FILES = (MODULES, SENTENCE_CONFIG, SENTENCE_BERT_CONFIG)
MODELOPT_CONFIG = "hf_quant_config.json"
AWQ_CONFIG, GPTQ_CONFIG = "quant_config.json", "quantize_config.json"
_INDEX_SUFFIX = ".index.json"
TIKTOKEN = "tiktoken.model"  # Kimi's; only the checkpoint's own code knows how to split text for it
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", TIKTOKEN, "vocab.txt")
TOKENIZER_SETTINGS = (CONFIG, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
# All that we or transformers' tokenizers read, apart from the weights.
SMALL_FILES = (
    *TOKENIZER_FILES,
    *TOKENIZER_SETTINGS,
    "merges.txt",
    TEMPLATE,
    PROCESSOR_TEMPLATE,
    PROCESSOR,
    PREPROCESSOR,
    *POOLING_FILES,
    GENERATION,
    MODELOPT_CONFIG,
    AWQ_CONFIG,
    GPTQ_CONFIG,
    PARAMS,
    TEKKEN,
    SINGLE_FILE + _INDEX_SUFFIX,
    CONSOLIDATED + _INDEX_SUFFIX,
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"can't read {path}: {one_line(error)}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def weight_files(folder: Path, single_file: str) -> list[str]:
    """List the model's weight files, whether present or not: the index's shards, or else `single_file`.

    Other safetensors files in the folder are ignored.
    """
    index = weight_index(folder, single_file)
    return sorted(set(read_weight_map(folder / index).values())) if index else [single_file]


def weight_index(folder: Path, single_file: str) -> str | None:
    """The name of the index, if these weights are sharded."""
    return name if (folder / (name := single_file + _INDEX_SUFFIX)).exists() else None


def read_weight_map(index: Path) -> dict[str, str]:
    """Read a safetensors index: the file that holds each tensor, by tensor name."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise StartupError(f"{index} has no weight_map from tensors to files")
    return weight_map


def has_any_weights(folder: Path) -> bool:
    """Whether the folder has any weight file, even in a format that we can't load."""
    patterns = ("*.safetensors", "pytorch_model*.bin", "*.pth", "*.gguf")
    return any(any(folder.glob(pattern)) for pattern in patterns)


def tokenizer_code(folder: Path) -> list[str]:
    """List the Python files that define a custom tokenizer, from `auto_map` in tokenizer_config.json.

    Those that are in the folder already add the files that they import from beside them.
    """
    classes = read_optional_json(folder / TOKENIZER_CONFIG).get("auto_map")
    classes = classes.get("AutoTokenizer") if isinstance(classes, dict) else classes
    names = [str(name) for name in classes] if isinstance(classes, list) else []
    files = [f"{match[1]}.py" for name in names if (match := re.fullmatch(r"(\w+)\.\w+", name))]
    for file in files:  # it grows meanwhile
        with contextlib.suppress(OSError):
            modules = re.findall(
                r"(?m)^\s*from\s+\.(\w+)\s+import", (folder / file).read_bytes().decode("latin-1")
            )
            files += {f"{module}.py" for module in modules}.difference(files)
    return sorted(set(files))


def has_files(folder: Path, names: list[str]) -> bool:
    return all((folder / name).is_file() for name in names)
