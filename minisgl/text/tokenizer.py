"""Loads the checkpoint's tokenizer."""

import json
import tempfile
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from minisgl.core import StartupError
from minisgl.core.errors import one_line
from minisgl.core.model_spec import Checkpoint
from minisgl.models.folder import CONFIG, TEKKEN, TOKENIZER_SETTINGS, read_json
from minisgl.text.tekken import TekkenTokenizer


def load_tokenizer(checkpoint: Checkpoint, scratch: str | None = None) -> PreTrainedTokenizerBase:
    """A process that may be killed meanwhile gives as `scratch` a folder that another will remove."""
    folder = checkpoint.folder
    if checkpoint.tekken:
        return TekkenTokenizer(Path(folder, TEKKEN))
    # Given a tekken.json, transformers would prefer it wherever mistral-common is installed.
    files = {path.name: path for path in Path(folder).absolute().iterdir() if path.name != TEKKEN}
    settings = {name: read_json(files[name]) for name in TOKENIZER_SETTINGS if name in files}
    settings.get(CONFIG, {}).pop("auto_map", None)  # the model's code, which even trust does not run
    # Older transformers takes any large tokenizer for Mistral's if the config has no transformers_version,
    # and warns of a regex that it doesn't have.
    is_mistral = settings.get(CONFIG, {}).get("model_type") == "mistral"
    options = {} if is_mistral else {"fix_mistral_regex": False}
    # transformers reads only bare UTF-8, so it gets the files that people edit as we have read them.
    with tempfile.TemporaryDirectory(prefix="tokenizer-files-", dir=scratch) as copy:
        try:
            for name, path in files.items():
                if name in settings:
                    Path(copy, name).write_text(json.dumps(settings[name]))
                else:
                    Path(copy, name).symlink_to(path)
            tokenizer = AutoTokenizer.from_pretrained(
                copy, local_files_only=True, trust_remote_code=checkpoint.trust_tokenizer_code, **options
            )
            # The first call switches off stored truncation and padding, which is unsafe among threads.
            tokenizer.encode("")
        except Exception as error:  # transformers and tokenizers raise many kinds, and seldom name a file
            if "tokenizer.json" in files:
                read_json(files["tokenizer.json"])
            reason = one_line(error).replace(copy, folder)
            raise StartupError(f"can't load the tokenizer in {folder}: {reason}") from None
    return tokenizer
