"""Wraps Mistral's tekken.json as a transformers tokenizer."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from minisgl.checkpoint.folder import read_json
from minisgl.core import StartupError
from minisgl.core.errors import one_line
from minisgl.text.tokenization.ranked_bpe import ranked_bpe

if TYPE_CHECKING:
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer


class TekkenTokenizer(PreTrainedTokenizerFast):
    """Encodes with mistral-common, so that no text ever becomes a control token.

    An equivalent `tokenizers` backend, with the same ids, serves decoding, streaming and grammars.
    """

    def __init__(self, path: Path) -> None:
        settings: Any = read_json(path).get("config")
        try:
            # Imported late: the package is optional.
            from mistral_common.protocol.instruct.validator import ValidationMode
            from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

            # In this mode a conversation may end with any role, as with a chat template.
            mistral: Any = MistralTokenizer.from_file(path, ValidationMode.agnostic)
            backend = _equivalent(mistral.instruct_tokenizer.tokenizer, settings["pattern"])
        except Exception as error:  # it checks a file by assertions and look-ups
            raise StartupError(f"can't load {path}: {type(error).__name__}: {one_line(error)}") from None
        super().__init__(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
        self.mistral = mistral

    def encode(self, text: str, add_special_tokens: bool = True, **_: Any) -> list[int]:
        return self.mistral.instruct_tokenizer.tokenizer.encode(text, bos=add_special_tokens, eos=False)


def _equivalent(tekken: "Tekkenizer", pattern: str) -> Tokenizer:
    # The control tokens come first. Some of their names are members of an enum.
    controls = ["".join(tekken.id_to_piece(token_id)) for token_id in range(tekken.num_special_tokens)]
    ranks = {tekken.id_to_byte_piece(token_id): token_id for token_id in range(len(controls), tekken.n_words)}
    return ranked_bpe(ranks, {name: token_id for token_id, name in enumerate(controls)}, pattern)
