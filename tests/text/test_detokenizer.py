"""Forced tokens in, text out."""

import codecs
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minisgl.core import SamplingParams
from minisgl.core.messages import Abort, Accepted, TokenOutput
from minisgl.text.detokenizer import Detokenizer
from tests.checkpoints import BOS, EOS, VOCAB
from tests.text.pieces import PIECES, byte_level_tokenizer, piece, sentencepiece_tokenizer

seeded = settings(max_examples=200, derandomize=True, database=None, deadline=None)


@pytest.fixture(scope="module")
def byte_level():
    return byte_level_tokenizer()


@pytest.fixture(scope="module")
def sentencepiece():
    return sentencepiece_tokenizer()


def outputs(tokenizer, steps, ending="length", **params):
    """What a client gets when each step brings these tokens."""
    detokenizer = Detokenizer(tokenizer)
    events = [TokenOutput(7, list(tokens), None, 0) for tokens in steps]
    events[-1].finish_reason = ending
    converted, _ = detokenizer.convert([Accepted(7, 1, SamplingParams(**params)), *events])
    assert not detokenizer.streams
    return converted[1:]


def texts(tokenizer, tokens, **options):
    return [output.text for output in outputs(tokenizer, [[token] for token in tokens], **options)]


def cut(items, data):
    places = data.draw(st.sets(st.integers(1, len(items))))
    return [items[start:end] for start, end in itertools.pairwise(sorted({0, len(items), *places}))]


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_only_an_incomplete_character_is_held_back(request, kind):
    tokenizer = request.getfixturevalue(kind)
    assert texts(tokenizer, "a🦊b".encode()) == ["a", "", "", "", "🦊", "b"]
    assert texts(tokenizer, "a🦊b".encode()[:3]) == ["a", "", "\ufffd"]
    assert texts(tokenizer, b"\x80" * 100) == ["\ufffd"] * 100


def test_the_tokenizers_work_does_not_grow_with_the_output(byte_level, monkeypatch):
    backend = byte_level.backend_tokenizer
    decoded, decode = [], backend.decode
    monkeypatch.setattr(backend, "decode", lambda ids, **how: decoded.extend(ids) or decode(ids, **how))

    def work(length):
        decoded.clear()
        texts(byte_level, b"\x80" * length)
        return len(decoded)

    assert work(1000) == work(10) > 0


def test_a_first_word_keeps_its_space(sentencepiece):
    assert texts(sentencepiece, [piece("▁day")]) == [" day"]


def test_special_tokens_show_only_on_request(byte_level):
    tokens = [BOS, byte_level.convert_tokens_to_ids("<think>"), EOS]
    assert texts(byte_level, tokens) == ["", "<think>", ""]
    assert texts(byte_level, tokens, skip_special_tokens=False) == ["<s>", "<think>", "</s>"]


def test_a_stop_token_shows_only_on_request(byte_level):
    assert texts(byte_level, b"ab", ending="stop") == ["a", ""]
    assert texts(byte_level, b"ab", ending="stop", include_stop_str_in_output=True) == ["a", "b"]


def test_a_stop_string_aborts_once_and_drops_the_tokens_in_flight(byte_level):
    events = [TokenOutput(7, [token], None, 0) for token in b"a..b"] + [TokenOutput(7, [], "abort", 0)]
    converted, aborts = Detokenizer(byte_level).convert([Accepted(7, 1, SamplingParams(stop=".")), *events])
    assert [(output.text, output.finish_reason) for output in converted[1:]] == [("a", None), ("", "stop")]
    assert aborts == [Abort(7)]


def test_a_stop_string_does_not_count_before_min_tokens(byte_level):
    assert "".join(texts(byte_level, b"a.b.c", stop=".", min_tokens=2)) == "a.b"


@seeded
@given(st.lists(st.integers(0, VOCAB - 1) | st.integers(256, 267), min_size=1), st.booleans(), st.data())
def test_byte_level_text_is_the_tokenizers_own(byte_level, tokens, skip, data):
    known = [token for token in tokens if token < len(byte_level)]
    expected = byte_level.decode(known, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
    for steps in ([tokens], cut(tokens, data)):
        assert "".join(one.text for one in outputs(byte_level, steps, skip_special_tokens=skip)) == expected


@seeded
@given(st.text(min_size=1))
def test_each_character_is_sent_with_its_last_byte(byte_level, text):
    raw = text.encode()
    for count, sent in enumerate(itertools.accumulate(texts(byte_level, raw)), 1):
        assert sent == codecs.decode(raw[:count], errors="ignore")


# Whole characters only: SentencePiece's decoder spoils a whole run of byte tokens for one bad byte.
characters = st.characters(codec="utf-8").map(lambda character: list(character.encode()))
words = st.sampled_from([BOS, EOS, *map(piece, PIECES)]).map(lambda token: [token])


@seeded
@given(st.lists(characters | words, min_size=1), st.booleans(), st.data())
def test_sentencepiece_prompt_plus_text_is_the_decoding_of_both(sentencepiece, units, skip, data):
    tokens = [token for unit in units for token in unit]
    prompt = sentencepiece.encode("good", add_special_tokens=False)
    expected = sentencepiece.decode(
        prompt + tokens, skip_special_tokens=skip, clean_up_tokenization_spaces=False
    )
    for steps in ([tokens], cut(tokens, data)):
        text = "".join(one.text for one in outputs(sentencepiece, steps, skip_special_tokens=skip))
        assert "good" + text == expected
