"""Loads the checkpoint's tokenizer."""

import json
import tempfile
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from minisgl.core import StartupError
from minisgl.core.errors import one_line
from minisgl.models.folder import TOKENIZER_SETTINGS, read_json


def load_tokenizer(folder: str, scratch: str | None = None) -> PreTrainedTokenizerBase:
    """A process that may be killed meanwhile gives as `scratch` a folder that another will remove."""
    files = {path.name: path for path in Path(folder).absolute().iterdir()}
    settings = {name: read_json(files[name]) for name in TOKENIZER_SETTINGS if name in files}
    # Older transformers takes any large tokenizer for Mistral's if the config has no transformers_version,
    # and warns of a regex that it doesn't have.
    is_mistral = settings.get("config.json", {}).get("model_type") == "mistral"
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
                copy, local_files_only=True, trust_remote_code=False, **options
            )
            # The first call switches off stored truncation and padding, which is unsafe among threads.
            tokenizer.encode("")
        except Exception as error:  # transformers and tokenizers raise many kinds, and seldom name a file
            if "tokenizer.json" in files:
                read_json(files["tokenizer.json"])
            reason = one_line(error).replace(copy, folder)
            raise StartupError(f"can't load the tokenizer in {folder}: {reason}") from None
    return tokenizer
