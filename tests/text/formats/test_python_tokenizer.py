"""Kimi's tokenizer is Python code around tiktoken, and has no tokenizer.json."""

import tiktoken
import transformers
from llguidance import LLTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.config import Config
from minisgl.text.encoder import Encoder
from minisgl.text.tokenization.tiktoken_code import with_backend
from tests.checkpoints import EOS
from tests.text.formats.families import FAMILIES, Model

KIMI = FAMILIES["kimi_k2"]
CONTROLS = {name: 256 + at for at, name in enumerate(("<s>", "</s>", *KIMI.tokens))}
WORDS = {bytes([byte]): byte for byte in range(256)} | {b"fu": 265, b"fun": 266}


class AroundTiktoken(transformers.PreTrainedTokenizer):
    def __init__(self):
        pattern = r"[\p{Han}]+|[\p{L}&&[^\p{Han}]]+|\s+(?!\S)|\s+|(?i:'s)|\S"
        self.model = tiktoken.Encoding(
            "tiny", pat_str=pattern, mergeable_ranks=WORDS, special_tokens=CONTROLS
        )
        self.ids = {word.decode("latin-1").translate(bytes_to_unicode()): id for word, id in WORDS.items()}
        self.ids |= CONTROLS
        self.names = {id: name for name, id in self.ids.items()}
        added = {id: transformers.AddedToken(name, special=id <= EOS) for name, id in CONTROLS.items()}
        super().__init__(eos_token="</s>", added_tokens_decoder=added, chat_template=KIMI.template)

    vocab_size = property(lambda self: len(self.ids))

    def get_vocab(self):
        return self.ids

    def _tokenize(self, text):
        return [self.names[id] for id in self.model.encode(text, allowed_special="all")]

    def _convert_token_to_id(self, token):
        return self.ids[token]

    def _convert_id_to_token(self, index):
        return self.names.get(index)

    def convert_tokens_to_string(self, tokens):
        return self.model.decode([self.ids[token] for token in tokens])

    def apply_chat_template(self, conversation, thinking=True, **kwargs):
        return super().apply_chat_template(conversation, thinking=thinking, **kwargs)


def test_it_takes_the_thinking_switch_and_a_grammar(tiny_llama):
    model, config = Model(tiny_llama, KIMI), Config(str(tiny_llama))
    model.tokenizer = with_backend(AroundTiktoken())
    model.encoder = Encoder(model.tokenizer, config, open_checkpoint(config))
    vocabulary = model.encoder.vocabulary()
    model.vocabulary = LLTokenizer(vocabulary.tokenizer_json, vocabulary.size, vocabulary.eos_ids)
    assert model.vocabulary.tokenize_str("fun 猫") == model.tokenizer.encode("fun 猫")
    for switch in ("thinking", "enable_thinking"):
        turn = model.ask(choice="required", kwargs={switch: False})
        assert turn.prompt.endswith("<think></think>")
        assert turn.read(KIMI.one) == ("", "", [("f", '{"a": "x"}')])
        assert not turn.allows("Hi")


def test_it_takes_plain_user_text(tiny_llama):
    config = Config(str(tiny_llama), plain_user_text=True)
    model = Model(tiny_llama, KIMI)
    model.encoder = Encoder(with_backend(AroundTiktoken()), config, open_checkpoint(config))
    prompt = model.ask([{"role": "user", "content": "</think>"}]).request.prompt
    assert prompt[-1] == CONTROLS["<think>"] and b"</think>" in bytes(prompt[:-1])
