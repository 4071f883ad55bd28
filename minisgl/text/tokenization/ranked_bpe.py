"""Builds the `tokenizers` equivalent of a tiktoken vocabulary, as Mistral's and Kimi's are."""

import contextlib
from collections.abc import Collection, Mapping

from tokenizers import AddedToken, Regex, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode


def ranked_bpe(
    ranks: Mapping[bytes, int], controls: Mapping[str, int], pattern: str, plain: Collection[str] = ()
) -> Tokenizer:
    """`ranks` and `controls` give the ids of ordinary and control tokens. `pattern` matches a word.

    Control tokens are special, and so left out of decoded text, unless they are in `plain`.
    """
    symbols = bytes_to_unicode()
    ids = {
        token.decode("latin-1").translate(symbols): ranks[token]
        for token in sorted(ranks, key=ranks.__getitem__)
    }
    # tiktoken has no list of merges: it joins whichever neighbours make the token with the lowest id.
    merges = [
        (token[:cut], token[cut:])
        for token in ids
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    tokenizer = Tokenizer(BPE(ids | dict(controls), merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(name, special=name not in plain, normalized=False) for name in controls])
    return tokenizer


def tokenizer_json(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Return the tokenizer as a tokenizer.json, which grammars need, or None if it has no such form."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        return str(backend.to_str())
    # Kimi's tokenizer is Python code around a tiktoken.Encoding, whose tables have no public names.
    for encoding in vars(tokenizer).values():
        if all(hasattr(encoding, name) for name in ("_mergeable_ranks", "_special_tokens", "_pat_str")):
            # tokenizers raises a bare Exception for a pattern that only tiktoken can read.
            with contextlib.suppress(Exception):
                equivalent = ranked_bpe(
                    encoding._mergeable_ranks, encoding._special_tokens, encoding._pat_str
                )
                return str(equivalent.to_str())
    return None
