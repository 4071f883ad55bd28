"""Maps each token id to the bytes that it adds to the decoded text."""

import re
from functools import partial

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenBytes(dict[int, bytes]):
    """A cache of each token's bytes, filled on demand.

    With it, streaming needs no tokenizer call per step, and never decodes earlier tokens again.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__()
        # Past transformers' wrapper, which would cost several times the work.
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._name = backend.id_to_token if backend else tokenizer.convert_ids_to_tokens
        slow_decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._decode = partial(backend.decode if backend else slow_decode, skip_special_tokens=False)
        added = tokenizer.added_tokens_decoder
        self.special_ids = {*tokenizer.all_special_ids, *(i for i, token in added.items() if token.special)}
        self.byte_of_symbol = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
        # Decoders drop the space before a text's first word, so each token is decoded behind another.
        self.anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self.anchor_length = len(self._decode(self.anchor))

    def __missing__(self, token_id: int) -> bytes:
        self[token_id] = found = self._bytes_of(token_id)
        return found

    def _bytes_of(self, token_id: int) -> bytes:
        name = self._name(token_id)
        if name is None:  # a model's vocabulary is often padded beyond its tokenizer's
            return b""
        text = self._decode([*self.anchor, token_id])[self.anchor_length :]
        # Only a part of a character decodes to U+FFFD. Its bytes are in its name, in one of two spellings.
        if "\ufffd" in text:
            if match := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(match[1])
            if all(symbol in self.byte_of_symbol for symbol in name):
                return bytes(self.byte_of_symbol[symbol] for symbol in name)
        return text.encode()
