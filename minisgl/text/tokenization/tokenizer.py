"""Loads the checkpoint's tokenizer, the same on every version of transformers that we allow."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers.models import BPE
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerBase
from transformers.tokenization_utils_base import generate_merges

from minisgl.checkpoint.folder import (
    CONFIG,
    PROCESSOR_TEMPLATE,
    TEKKEN,
    TIKTOKEN,
    TOKENIZER_FILES,
    TOKENIZER_SETTINGS,
    read_json,
)
from minisgl.core import StartupError
from minisgl.core.errors import one_line
from minisgl.core.model_spec import Checkpoint
from minisgl.text.tokenization.tekken import TekkenTokenizer
from minisgl.text.tokenization.tiktoken_code import loading_tiktoken_code, with_backend

_TOKENIZER, _TOKENIZER_CONFIG, _SENTENCEPIECE = "tokenizer.json", "tokenizer_config.json", "tokenizer.model"
_LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast")
_TEXT_FILES = (
    _TOKENIZER,
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "merges.txt",
    "vocab.json",
)


def load_tokenizer(checkpoint: Checkpoint, scratch: str | None = None) -> PreTrainedTokenizerBase:
    """Load the checkpoint's tokenizer. Raises StartupError.

    Temporary files go in `scratch`. A process that may be killed should give a folder that another will
    remove.
    """
    folder = checkpoint.tokenizer_folder or checkpoint.folder
    if checkpoint.tekken:
        return TekkenTokenizer(Path(folder, TEKKEN))
    # Given a tekken.json, transformers would prefer it wherever mistral-common is installed.
    files = {path.name: path for path in Path(folder).absolute().iterdir() if path.name != TEKKEN}
    settings = _corrected_settings(files)
    # Older transformers takes any large tokenizer for Mistral's if the config has no transformers_version,
    # and warns of a regex that it doesn't have.
    is_mistral = settings.get(CONFIG, {}).get("model_type") in ("mistral", "mistral3")
    options: dict[str, Any] = {} if is_mistral else {"fix_mistral_regex": False}
    from_sentencepiece = _is_llama_sentencepiece(files, settings.get(_TOKENIZER_CONFIG, {}))
    # For a Mistral, AutoTokenizer would take a generic class, which reads tokenizer.model wrongly in 5.17.
    loader = LlamaTokenizer if from_sentencepiece else AutoTokenizer
    from_tiktoken = files.keys() & TOKENIZER_FILES == {TIKTOKEN}
    prepared = loading_tiktoken_code() if from_tiktoken else contextlib.nullcontext()
    with _temporary_copy(files, settings, scratch) as copy, prepared:
        try:
            tokenizer = loader.from_pretrained(
                copy, local_files_only=True, trust_remote_code=checkpoint.trust_tokenizer_code, **options
            )
            if from_sentencepiece:
                _rank_merges_by_score(tokenizer, files[_SENTENCEPIECE])
            if from_tiktoken:
                tokenizer = with_backend(tokenizer)
            # Gemma 4's files may add no BOS, and without one the model only repeats itself.
            if checkpoint.spec.needs_bos and tokenizer.bos_token and not tokenizer.encode(""):
                tokenizer.add_bos_token = True
            # The first call switches off stored truncation and padding, which is unsafe among threads.
            tokenizer.encode("")
        except Exception as error:  # transformers and tokenizers raise many kinds, and seldom name a file
            _name_unreadable_file(Path(folder))
            reason = one_line(error).replace(copy, folder)
            raise StartupError(f"can't load the tokenizer in {folder}: {reason}") from None
    if not tokenizer.chat_template and (path := files.get(PROCESSOR_TEMPLATE)):
        if not isinstance(template := read_json(path).get("chat_template"), str):
            raise StartupError(f"{path} must hold a string as its chat_template")
        tokenizer.chat_template = template
    return tokenizer


def _corrected_settings(files: dict[str, Path]) -> dict[str, dict[str, Any]]:
    """Read the settings files, check them, and correct what some version of transformers would get wrong."""
    settings = {name: read_json(files[name]) for name in TOKENIZER_SETTINGS if name in files}
    config, own = settings.get(CONFIG, {}), settings.get(_TOKENIZER_CONFIG, {})
    config.pop("auto_map", None)  # the model's code, which even trust does not run
    if config.get("model_type") == "kimi_k2":  # transformers knows it only by the name of its architecture
        config["model_type"] = "deepseek_v3"
    for key in ("model_max_length", "max_len"):
        if not isinstance(own.get(key), int | float | None):
            raise StartupError(f"{key} in {files[_TOKENIZER_CONFIG]} must be a number; got {own[key]!r:.40}")
    if not own.get("extra_special_tokens"):  # in 5.17, an empty one hides additional_special_tokens
        own.pop("extra_special_tokens", None)
    own.pop("clean_up_tokenization_spaces", None)  # it would drop spaces before punctuation, or warn of that
    # Llama's class puts SentencePiece's rules in place of the file's, and a byte-level one then loses spaces.
    labelled = own if own.get("tokenizer_class") else config
    if labelled.get("tokenizer_class") in _LLAMA_CLASSES and _TOKENIZER in files:
        stored = read_json(files[_TOKENIZER])
        if '"ByteLevel"' in json.dumps([stored.get("pre_tokenizer"), stored.get("decoder")]):
            labelled["tokenizer_class"] = "PreTrainedTokenizerFast"
    # Qwen3.5 names Qwen2's class, whose rules would cut words at their combining marks.
    is_qwen3_5 = str(config.get("model_type")).startswith("qwen3_5")
    if is_qwen3_5 and labelled.get("tokenizer_class") in ("Qwen2Tokenizer", "Qwen2TokenizerFast"):
        labelled["tokenizer_class"] = "Qwen3_5Tokenizer"
    return settings


def _is_llama_sentencepiece(files: dict[str, Path], tokenizer_config: dict[str, Any]) -> bool:
    is_llama = (
        tokenizer_config.get("tokenizer_class") in _LLAMA_CLASSES and "auto_map" not in tokenizer_config
    )
    return is_llama and _SENTENCEPIECE in files and _TOKENIZER not in files


def _rank_merges_by_score(tokenizer: PreTrainedTokenizerBase, path: Path) -> None:
    """Merge as SentencePiece does. transformers ranks by id, which splits runs of spaces differently."""
    model = SentencePieceProcessor(model_proto=path.read_bytes())
    vocab = {model.id_to_piece(index): index for index in range(model.vocab_size())}
    merges = generate_merges(vocab, {piece: model.get_score(index) for piece, index in vocab.items()})
    tokenizer.backend_tokenizer.model = BPE(vocab, merges, fuse_unk=True, byte_fallback=True)


@contextlib.contextmanager
def _temporary_copy(
    files: dict[str, Path], settings: dict[str, dict[str, Any]], scratch: str | None
) -> Iterator[str]:
    """Make a folder with these settings, in the bare UTF-8 that transformers needs, and links to the rest."""
    with contextlib.ExitStack() as cleanup:
        try:
            scratch = scratch or tempfile.gettempdir()
            copy = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tokenizer-files-", dir=scratch))
            for name, path in files.items():
                if name in settings:
                    Path(copy, name).write_text(json.dumps(settings[name]))
                else:
                    Path(copy, name).symlink_to(path)
        except OSError as error:
            place = f"the temp folder {scratch}" if scratch else "any temp folder"
            raise StartupError(f"can't write to {place}: {error.strerror}; set TMPDIR to another") from None
        yield copy


def _name_unreadable_file(folder: Path) -> None:
    """Raise a StartupError for the first of the tokenizer's files that can't be read, if there is one."""
    if (folder / _TOKENIZER).exists():
        read_json(folder / _TOKENIZER)
    for path in (path for pattern in _TEXT_FILES for path in folder.glob(pattern)):
        try:
            path.read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            raise StartupError(f"can't read {path} as UTF-8: {one_line(error)}") from None
