"""Tokenizer files that versions of transformers read differently, and faults while they are loaded."""

import errno
import importlib.resources
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import sentencepiece

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.text.tokenization.tokenizer import load_tokenizer
from tests.checkpoints import edit_json
from tests.text.pieces import byte_level_tokenizer


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def load(folder, scratch=None):
    return load_tokenizer(open_checkpoint(Config(str(folder))), scratch)


def refusal(folder, scratch=None):
    with pytest.raises(StartupError) as caught:
        load(folder, scratch)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("model_type", "labelled_in", "others"),
    [
        ("llama", "tokenizer_config.json", {}),  # DeepSeek-R1-Distill-Llama
        ("qwen3", "tokenizer_config.json", {}),  # DeepSeek-R1-0528-Qwen3
        ("llama", "config.json", {}),
        ("llama", "tokenizer_config.json", {"auto_map": {"AutoTokenizer": [None, "untrusted.Code"]}}),
    ],
)
def test_a_byte_level_tokenizer_labelled_as_llamas_keeps_its_spaces(folder, model_type, labelled_in, others):
    byte_level_tokenizer().save_pretrained(folder)
    edit_json(folder / "config.json", model_type=model_type)
    edit_json(folder / "tokenizer_config.json", tokenizer_class=None)
    edit_json(folder / labelled_in, tokenizer_class="LlamaTokenizerFast", **others)
    tokenizer = load(folder)
    ids = tokenizer.encode("two words\né", add_special_tokens=False)
    assert (ids, tokenizer.decode(ids)) == (list("two words\né".encode()), "two words\né")


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"])
def test_qwen3_5_labelled_as_qwen2_keeps_combining_marks_in_their_words(folder, model_type):
    edit_json(folder / "config.json", model_type=model_type)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    assert len(load(folder).backend_tokenizer.pre_tokenizer.pre_tokenize_str("नमस्ते दुनिया")) == 2


@pytest.mark.parametrize(("model_type", "legacy"), [("llama", False), ("mistral", True)])
def test_a_sentencepiece_model_gives_its_own_ids(folder, model_type, legacy):
    sample = importlib.resources.files("mistral_common") / "data/tokenizer.model.v1"
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(sample.read_bytes())
    (folder / "tokenizer_config.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=legacy)
    edit_json(folder / "added_tokens.json", **{"<|im_end|>": 32000})
    edit_json(folder / "config.json", model_type=model_type)
    text = "Hello  world\n    🦊 12"
    expected = sentencepiece.SentencePieceProcessor(model_proto=sample.read_bytes()).encode(text)
    tokenizer = load(folder)
    assert tokenizer.encode(text + "<|im_end|>", add_special_tokens=False) == [*expected, 32000]
    assert tokenizer.decode(expected) == text


def test_additional_special_tokens_count_beside_empty_extra_ones(folder):
    edit_json(
        folder / "tokenizer_config.json", additional_special_tokens=["<|turn|>"], extra_special_tokens={}
    )
    assert len(load(folder).encode("<|turn|>", add_special_tokens=False)) == 1


@pytest.mark.parametrize(("key", "value"), [("model_max_length", "2"), ("max_len", "lots")])
def test_a_length_limit_that_is_no_number_is_named(folder, key, value):
    settings = folder / "tokenizer_config.json"
    edit_json(settings, remove=["model_max_length"], **{key: value})
    assert refusal(folder) == f"{key} in {settings} must be a number; got {value!r}"


@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"])
@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_a_template_that_is_not_utf8_is_named(folder, name, encoding):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("Café {{ messages }}", encoding)
    assert refusal(folder).startswith(f"can't read {folder / name} as UTF-8")


@pytest.mark.parametrize("call", ["write_text", "symlink_to"])
def test_a_full_temp_folder_is_named_and_left_clean(folder, tmp_path, monkeypatch, call):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(Path, call, full)
    message = refusal(folder, str(scratch))
    assert f"temp folder {scratch}: No space left on device" in message
    assert str(folder) not in message
    assert not list(scratch.iterdir())


def test_a_missing_temp_folder_is_named(folder, tmp_path, monkeypatch):
    assert f"temp folder {tmp_path / 'gone'}: No such file" in refusal(folder, str(tmp_path / "gone"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: [str(tmp_path / "gone")])
    assert "can't write to any temp folder" in refusal(folder)
