"""Small tokenizers of the two kinds that real models have, each with some tokens longer than a byte."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.checkpoints import BOS, CHAT_TEMPLATE

PIECES = ["▁", "▁day", "one▁E", "D▁two", "▁▁", "▁.", "▁n't", "猫", "▁é", "\ufffd"]
MERGED = [b" day", b"  ", b" .", "猫".encode(), b" \xf0\x9f", b"\xa6\x8a!", b"\x8a\xf0", "\ufffd".encode()]


def piece(name):
    return 258 + PIECES.index(name)


def sentencepiece_tokenizer():
    """As Llama 2's and Mistral's: ▁ for a space, byte fallback, and a BOS. Token n below 256 is byte n."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>", *PIECES]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return _wrap(tokenizer)


def byte_level_tokenizer():
    """As Llama 3's and Qwen's: a token may begin or end inside a character."""
    symbols = bytes_to_unicode()
    merged = ("".join(symbols[byte] for byte in token) for token in MERGED)
    names = [*(symbols[byte] for byte in range(256)), "<s>", "</s>", *merged]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(["<think>"])
    return _wrap(tokenizer)


def _wrap(tokenizer):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )
