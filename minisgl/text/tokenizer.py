"""Loads the checkpoint's tokenizer."""

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from minisgl.core import StartupError
from minisgl.core.errors import one_line


def load_tokenizer(folder: str) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        # The first call switches off stored truncation and padding, which is unsafe once threads share it.
        tokenizer.encode("")
    except Exception as error:  # transformers and tokenizers raise many kinds
        raise StartupError(f"can't load the tokenizer in {folder}: {one_line(error)}") from None
    return tokenizer
