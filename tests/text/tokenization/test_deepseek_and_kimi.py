"""DeepSeek's tokenizer.json under its misleading label, and a tokenizer laid out as Kimi's is."""

import base64
import importlib.util
import json
import os
import sys

import pytest
import transformers.dynamic_module_utils
from llguidance import LLTokenizer
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.checkpoint.hubs.fetching import fetch_trusted_code
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.messages import Chat
from minisgl.text.templates.chat_template import ChatTemplate
from minisgl.text.tokenization.token_bytes import TokenBytes
from minisgl.text.tokenization.tokenizer import load_tokenizer
from tests.checkpoints import TINY, edit_json
from tests.deepseek_checkpoints import SIZES, YARN

TEXT = "ab 12123  ab\n你好ab é"
PIECES = [*(bytes([byte]) for byte in range(256)), b"ab", b"12", b"1212", b" ab", b"\xbda"]
CODE = {
    "own_tokenizer.py": r"""
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer
from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode

from .own_greeting import GREETING


class Own(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}
    vocab_size = 265

    def __init__(self, vocab_file, added_tokens_decoder, **settings):
        added = {token.content: index for index, token in added_tokens_decoder.items()} | {"<spare>": 264}
        pattern = r"\p{Han}+| ?[\p{L}&&[^\p{Han}]]+|\p{N}{1,3}|\s|[^\s\p{L}\p{N}]+"
        ranks = load_tiktoken_bpe(vocab_file)
        self.model = tiktoken.Encoding("own", pat_str=pattern, mergeable_ranks=ranks, special_tokens=added)
        self.ids = added | {k.decode("latin-1").translate(bytes_to_unicode()): i for k, i in ranks.items()}
        super().__init__(added_tokens_decoder=added_tokens_decoder, **settings)

    def get_vocab(self):
        return self.ids

    def _convert_token_to_id(self, token):
        return self.ids.get(token)

    def encode(self, text):
        return self.model.encode(text, allowed_special="all")

    def apply_chat_template(self, conversation, thinking=True, **options):
        return super().apply_chat_template(conversation, thinking=thinking, greeting=GREETING, **options)
""",
    "own_greeting.py": "GREETING = 'Hello'\n",
}


def write_config(folder, architecture, model_type):
    config = TINY | SIZES | {"architectures": [architecture], "model_type": model_type, "rope_scaling": YARN}
    if model_type == "kimi_k25":
        text = config | {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "kimi_k2"}
        config = {"architectures": [architecture], "model_type": model_type, "text_config": text}
    edit_json(folder / "config.json", **config, auto_map={"AutoConfig": "configuration.Absent"})


def opened(folder, **flags):
    return open_checkpoint(Config(str(folder), dummy_weight=True, **flags))


@pytest.mark.parametrize("version", ["V3", "V32"])
def test_deepseek_is_encoded_by_its_tokenizer_json(tmp_path, version):
    write_config(tmp_path, f"Deepseek{version}ForCausalLM", f"deepseek_{version.lower()}")
    vocab = {piece.decode("latin-1").translate(bytes_to_unicode()): i for i, piece in enumerate(PIECES)}
    stored = Tokenizer(models.BPE(vocab, [("a", "b"), ("1", "2"), ("12", "12"), ("Ġ", "ab")]))
    digits = pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated")
    stored.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    stored.decoder = decoders.ByteLevel()
    stored.add_special_tokens(["<bos>", "<eos>"])
    stored.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizerFast", "legacy": True, "add_bos_token": True}
    edit_json(tmp_path / "tokenizer_config.json", bos_token="<bos>", eos_token="<eos>", **settings)
    tokenizer, expected = load_tokenizer(opened(tmp_path)), stored.encode(TEXT).ids
    assert tokenizer.encode(TEXT) == tokenizer.encode(TEXT, add_special_tokens=False) == expected
    assert tokenizer.decode(expected) == TEXT


@pytest.fixture
def kimi(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
    (folder := tmp_path / "kimi").mkdir()
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(PIECES))
    for name, text in (CODE | {"tiktoken.model": "".join(lines)}).items():
        (folder / name).write_text(text)
    (folder / "chat_template.jinja").write_text("{{ greeting }} {{ messages[0].content }} {{ thinking }}")
    added = {"[BOS]": True, "[EOS]": True, "<think>": False}
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="Own",
        auto_map={"AutoTokenizer": ["own_tokenizer.Own", None]},
        added_tokens_decoder={
            261 + i: {"content": name, "special": added[name]} for i, name in enumerate(added)
        },
        bos_token="[BOS]",
        eos_token="[EOS]",
    )
    write_config(folder, "DeepseekV3ForCausalLM", "kimi_k2")
    yield folder
    sys.modules.pop("transformers_modules", None)


@pytest.mark.parametrize("wrapped", [False, True], ids=["K2", "K2.5"])
def test_kimis_own_code_encodes_and_renders_and_grammars_get_its_vocabulary(kimi, wrapped, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(kimi / "copies"))
    if wrapped:
        (kimi / "config.json").unlink()
        write_config(kimi, "KimiK25ForConditionalGeneration", "kimi_k25")
    tokenizer, text = load_tokenizer(opened(kimi, trust_remote_code=True)), f"{TEXT}<think>[EOS]"
    assert os.environ["TIKTOKEN_CACHE_DIR"] == str(kimi / "copies") and not (kimi / "copies").exists()
    ids, token_bytes = tokenizer.encode(text, add_special_tokens=True, verbose=False), TokenBytes(tokenizer)
    assert ids[:5] == [256, *b" ", 257, *b"12"] and ids[-2:] == [263, 262] and 260 not in ids
    assert tokenizer.backend_tokenizer.encode(text).ids == ids
    assert b"".join(token_bytes[token] for token in ids) == text.encode()
    assert (tokenizer.eos_token_id, token_bytes.special_ids) == (262, {261, 262, 264})
    assert LLTokenizer(tokenizer.backend_tokenizer.to_str(), 301, [262]).tokenize_str(TEXT) == ids[:-2]
    template, messages = ChatTemplate(tokenizer, None), [{"role": "user", "content": "you"}]
    assert template.render(Chat(messages)) == "Hello you True"
    assert template.render(Chat(messages, template_kwargs={"thinking": False})) == "Hello you False"


def test_kimis_tokenizer_says_what_it_lacks(kimi, monkeypatch):
    with pytest.raises(StartupError, match=r"own_tokenizer\.py; --trust-remote-code lets it run"):
        opened(kimi)
    (kimi / "own_greeting.py").unlink()
    with pytest.raises(StartupError, match=r"can't load the tokenizer .*own_greeting\.py"):
        load_tokenizer(opened(kimi, trust_remote_code=True))
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name != "tiktoken" and find(name, *rest)
    )
    with pytest.raises(StartupError, match="pip install 'tiktoken"):
        opened(kimi, trust_remote_code=True)
    (kimi / "tokenizer_config.json").write_text(json.dumps({}))
    with pytest.raises(StartupError, match="names no code"):
        opened(kimi, trust_remote_code=True)


@pytest.mark.parametrize("on_hub", [list(CODE), ["own_tokenizer.py"]])
def test_the_modules_that_a_tokenizer_imports_are_fetched_too(kimi, on_hub):
    class Hub:
        def download(self, names):
            for name in set(names) & set(on_hub):
                (kimi / name).write_text(CODE[name])

    for name in CODE:
        (kimi / name).unlink()
    fetch_trusted_code(Hub(), kimi, Config("any"))
    assert not list(kimi.glob("*.py"))
    fetch_trusted_code(Hub(), kimi, Config("any", trust_remote_code=True))
    assert {path.name for path in kimi.glob("*.py")} == set(on_hub)
