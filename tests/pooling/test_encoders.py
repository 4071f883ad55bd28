"""BERT and XLM-RoBERTa against transformers, which runs each text alone."""

import pytest
import safetensors.torch
import torch
import transformers
from torch.nn.functional import normalize

from minisgl import LLM
from minisgl.core import RequestError, StartupError
from tests.checkpoints import edit_json, edit_tensors
from tests.pooling.checkpoints import CONTEXT, letter_tokenizer, write_encoder, write_modules

TEXTS = [
    "a cat",
    "",
    "the quick brown fox jumps over it",
    "dogs",
    "birds sing",
    "fish swim",
    "z" * (CONTEXT - 2),
]
CLASSIFIER = transformers.AutoModelForSequenceClassification
each_family = pytest.mark.parametrize("family", ["bert", "xlm-roberta"])


def start(folder, **flags):
    return LLM(folder, dtype="float32", **flags)


def assert_close(ours, theirs):
    torch.testing.assert_close(torch.tensor(ours), theirs, atol=2e-5, rtol=1e-4)


@torch.inference_mode()
def states(folder, texts):
    model = transformers.AutoModel.from_pretrained(folder)
    tokenizer = letter_tokenizer(model.config.model_type)
    return [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts]


@each_family
def test_without_modules_an_encoder_gives_the_mean_in_any_batch(tmp_path, family):
    expected = torch.stack([one.mean(0) for one in states(write_encoder(tmp_path, family), TEXTS)])
    for flags in {}, {"max_running_requests": 2, "max_prefill_length": 8}:
        with start(tmp_path, **flags) as llm:
            assert_close(llm.embed(TEXTS), expected)
            assert_close(llm.embed([[0, 4, 6, 4, 23, 2]]), expected[:1])


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_mode_and_prompts(tmp_path, include_prompt):
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    write_modules(
        write_encoder(tmp_path), ("Pooling", {"pooling_mode": modes, "include_prompt": include_prompt})
    )
    edit_json(
        tmp_path / "config_sentence_transformers.json",
        prompts={"query": "find ", "none": ""},
        default_prompt_name="query",
    )
    rows = []
    for one in states(tmp_path, [f"find {text}" for text in TEXTS[:-1]]):
        first = 0 if include_prompt else 5
        weights, one = torch.arange(1.0, len(one) + 1)[first:], one[first:]
        pooled = (
            one[-1],
            one[0],
            one.amax(0),
            one.mean(0),
            one.sum(0) / len(one) ** 0.5,
            weights @ one / weights.sum(),
        )
        rows.append(torch.cat(pooled))
    with start(tmp_path) as llm:
        assert_close(llm.embed(TEXTS[:-1]), torch.stack(rows))
        assert (
            llm.embed("cat", instruction="find ") == llm.embed("cat") != llm.embed("cat", prompt_name="none")
        )
        with pytest.raises(RequestError, match="no prompt 'other'; it has query, none"):
            llm.embed("cat", prompt_name="other")


def test_dense_normalize_and_dimensions(tmp_path):
    dense = {"in_features": 32, "out_features": 12, "activation_function": "torch.nn.modules.activation.Tanh"}
    switches = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    write_modules(write_encoder(tmp_path), ("Pooling", switches), ("Dense", dense), ("Normalize", None))
    linear = safetensors.torch.load_file(tmp_path / "2_Dense/model.safetensors")
    firsts = torch.stack([one[0] for one in states(tmp_path, TEXTS)])
    expected = (firsts @ linear["linear.weight"].T + linear["linear.bias"]).tanh()
    with start(tmp_path) as llm:
        assert_close(llm.embed(TEXTS), normalize(expected))
        assert_close(llm.embed(TEXTS, dimensions=5), normalize(expected[:, :5]))
        for dimensions in 0, 13, "5":
            with pytest.raises(RequestError, match="dimensions"):
                llm.embed("a", dimensions=dimensions)


def test_long_text_is_refused_unless_it_may_be_truncated(tmp_path):
    write_modules(write_encoder(tmp_path), ("Pooling", {"pooling_mode": "mean"}))
    edit_json(tmp_path / "sentence_bert_config.json", max_seq_length=10, do_lower_case=True)
    with start(tmp_path) as llm:
        with pytest.raises(RequestError, match=r"at index 1: .* 10 tokens. However, texts has 11 tokens"):
            llm.embed(["a" * 8, "a" * 9])
        assert llm.embed("ABCDEFGH" * 10**5, truncate_prompt_tokens=-1) == llm.embed("abcdefgh")
        assert llm.embed("abcdefgh", truncate_prompt_tokens=4) == llm.embed("ab")
        for count in 0, 2, 11:
            with pytest.raises(RequestError):
                llm.embed("abcdefgh", truncate_prompt_tokens=count)
    with start(tmp_path, max_seq_len_override=CONTEXT) as llm:
        assert len(llm.embed(TEXTS[-1])[0]) == 32


@each_family
@pytest.mark.parametrize("activation", [None, "torch.nn.modules.linear.Identity"])
@torch.inference_mode()
def test_a_cross_encoder_scores_and_truncates_as_transformers_does(tmp_path, family, activation):
    write_encoder(tmp_path, family, CLASSIFIER, sbert_ce_default_activation_function=activation)
    model, tokenizer = CLASSIFIER.from_pretrained(tmp_path), letter_tokenizer(family)
    documents = ["dogs", "birds sing", "the quick brown fox jumps", "abcdefgh"]
    with start(tmp_path) as llm:
        for query, most in (
            ("cat", None),
            ("cat", 14),
            ("which one", 14),
            ("which one", 15),
            ("where is the fox", 14),
        ):
            cut = {"truncation": True, "max_length": most} if most else {}
            logits = model(
                **tokenizer([query] * 4, documents, padding=True, return_tensors="pt", **cut)
            ).logits[:, 0]
            assert_close(
                llm.score(query, documents, truncate_prompt_tokens=most),
                logits if activation else logits.sigmoid(),
            )
        with pytest.raises(RequestError, match="needs an embedding model, but a reranker is loaded"):
            llm.embed("cat")


def test_an_early_bert_with_a_head_and_old_names(tmp_path):
    write_encoder(tmp_path, kind=transformers.AutoModelForMaskedLM)
    expected = states(tmp_path, ["cat"])[0].mean(0, keepdim=True)

    def renamed(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    edit_tensors(tmp_path, lambda tensors: {renamed(name): one for name, one in tensors.items()})
    with start(tmp_path) as llm:
        assert_close(llm.embed("cat"), expected)
        with pytest.raises(RequestError, match="needs a model that generates text, but an embedding model"):
            llm.generate("cat")


def test_nan_fails_the_call(tmp_path):
    name = "embeddings.word_embeddings.weight"
    edit_tensors(
        write_encoder(tmp_path), lambda all: all | {name: all[name].index_fill(0, torch.tensor(4), torch.nan)}
    )
    with start(tmp_path) as llm:
        with pytest.raises(RuntimeError, match="NaN"):
            llm.embed(["b", "a"])
        assert len(llm.embed("b")) == 1


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (None, {"tp": 2}, "takes no --tensor-parallel-size"),
        (None, {"runner": "generate"}, "can't generate"),
        (None, {"task": "score"}, "can't score"),
        (None, {"max_model_len": 41}, "only 40 positions"),
        (None, {"speculative_algorithm": "ngram"}, "needs a model that generates"),
        (lambda folder: write_encoder(folder, kind=CLASSIFIER, num_labels=3), {}, "3 labels"),
        (lambda folder: edit_json(folder / "config.json", position_embedding_type="alibi"), {}, "alibi"),
        (
            lambda folder: edit_json(folder / "config.json", num_hidden_layers=3),
            {},
            "lacks the tensor encoder.layer.2",
        ),
        (lambda folder: write_modules(folder, ("Pooling", {"pooling_mode": "median"})), {}, "median"),
        (lambda folder: write_modules(folder, ("Pooling", None)), {}, "can't read .*1_Pooling"),
        (
            lambda folder: write_modules(folder, ("Pooling", {"a": 1}), ("LayerNorm", None)),
            {},
            "lists .* LayerNorm",
        ),
        (lambda folder: write_modules(folder, ("SpladePooling", None)), {}, "lists .* SpladePooling"),
        (
            lambda folder: (folder / "modules.json").write_text('[{"path": "../x", "type": "Pooling"}]'),
            {},
            "leads out",
        ),
    ],
)
def test_what_cannot_be_served_is_refused_at_the_start(tmp_path, change, flags, message):
    write_encoder(tmp_path)
    if change:
        change(tmp_path)
    with pytest.raises(StartupError, match=message):
        start(tmp_path, **flags)
