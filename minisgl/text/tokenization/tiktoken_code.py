"""Loads a tokenizer that is a tiktoken.model and the checkpoint's own code, as Kimi's is."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from minisgl.text.tokenization.ranked_bpe import ranked_bpe

_CACHE_VARIABLE = "TIKTOKEN_CACHE_DIR"


class TiktokenTokenizer(PreTrainedTokenizerFast):
    """The checkpoint's own class encodes text and renders chats. All else uses an equivalent backend."""

    def __init__(self, own: Any) -> None:
        encoding = own.model
        plain = {token.content for token in own.added_tokens_decoder.values() if not token.special}
        backend = ranked_bpe(encoding._mergeable_ranks, encoding._special_tokens, encoding._pat_str, plain)
        super().__init__(
            tokenizer_object=backend,
            chat_template=own.chat_template,
            **own.special_tokens_map,
        )
        self.own = own

    def encode(self, text: str, *_: Any, **__: Any) -> list[int]:
        # Kimi's adds no BOS. Given any option, it would log a warning and take a slow path.
        return list(self.own.encode(text))

    @functools.wraps(PreTrainedTokenizerBase.apply_chat_template)  # its signature tells the reserved names
    def apply_chat_template(self, *arguments: Any, **options: Any) -> Any:
        return self.own.apply_chat_template(*arguments, **options)  # K2.5's writes the tools as TypeScript


def with_backend(own: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Wrap a checkpoint's own tokenizer, if it keeps a tiktoken encoding where Kimi's does."""
    return TiktokenTokenizer(own) if hasattr(getattr(own, "model", None), "_mergeable_ranks") else own


@contextlib.contextmanager
def loading_tiktoken_code() -> Iterator[None]:
    """Prepare for a checkpoint's code to load its tiktoken.model."""
    from transformers.models.gpt2 import tokenization_gpt2

    # Kimi K2's code imports it from where transformers 4 had it.
    vars(tokenization_gpt2).setdefault("bytes_to_unicode", bytes_to_unicode)
    # tiktoken would keep a copy of the file under its path, which differs at every start.
    before, os.environ[_CACHE_VARIABLE] = os.environ.get(_CACHE_VARIABLE), ""
    try:
        yield
    finally:
        del os.environ[_CACHE_VARIABLE]
        os.environ.update({} if before is None else {_CACHE_VARIABLE: before})
