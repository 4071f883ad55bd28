"""Builds the `tokenizers` equivalent of a tiktoken vocabulary, as Mistral's and Kimi's are."""

from collections.abc import Collection, Mapping

from tokenizers import AddedToken, Regex, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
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
