"""Qwen3-Embedding and Qwen3-Reranker, through the engine's chunks and prefix cache."""

import pytest
import torch
import transformers
from tokenizers import processors
from torch.nn.functional import normalize

from minisgl import LLM, SamplingParams
from minisgl.core import RequestError, StartupError
from tests.checkpoints import EOS, byte_tokenizer, edit_json, edit_tensors, write_checkpoint
from tests.pooling.checkpoints import write_modules
from tests.servers import Server
from tests.training.adapters import write_adapter

TWO_RANKS = {"tp": 2, "gpu_ids": "0,0" if torch.cuda.is_available() else None}
FLAGS = {"dtype": "float32", "max_prefill_length": 37, "num_pages": 2048, "max_running_requests": 4}
TEXTS = ["A shared opening, long enough for some pages. " + end for end in ("Cats", "Dogs and birds")] + [
    "Hi"
]
NO, YES = 258, 259


def assert_close(ours, theirs):
    torch.testing.assert_close(torch.tensor(ours), theirs, atol=2e-5, rtol=1e-4)


@pytest.fixture
@torch.inference_mode()
def embedder(tmp_path):
    """As published: without a head or the prefix `model.`, and with a tokenizer that appends EOS."""
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", EOS)]
    )
    model = transformers.AutoModel.from_pretrained(write_checkpoint(tmp_path, "qwen3", tokenizer=tokenizer))
    edit_tensors(
        tmp_path, lambda all: {name[6:]: one for name, one in all.items() if name != "lm_head.weight"}
    )
    states = [model(torch.tensor([[*text.encode(), EOS]])).last_hidden_state[0, -1] for text in TEXTS]
    return tmp_path, torch.stack(states)


def test_an_embedding_model_is_found_by_its_files(embedder):
    folder, states = embedder
    write_modules(folder, ("Pooling", {"pooling_mode_lasttoken": True}), ("Normalize", None))
    with LLM(folder, **FLAGS) as llm:
        assert_close(llm.embed(TEXTS), normalize(states))
        assert_close(llm.embed(TEXTS, dimensions=10), normalize(states[:, :10]))
        assert llm._engine.scheduler.totals.cached_tokens >= 3 * 32
        with pytest.raises(RequestError, match="needs a model that generates text"):
            llm.generate("Hi")
        with pytest.raises(RequestError, match="needs a reranker"):
            llm.score("Hi", "there")


@pytest.mark.parametrize(
    "flags", [{"is_embedding": True}, pytest.param({"task": "embed"} | TWO_RANKS, marks=pytest.mark.slow)]
)
def test_or_by_a_flag(embedder, flags):
    folder, states = embedder
    edit_json(folder / "config.json", architectures=["Qwen3Model"])
    with LLM(folder, **FLAGS | flags) as llm:
        assert_close(llm.embed(TEXTS), normalize(states))


def test_a_decoder_is_pooled_only_by_its_last_token(embedder):
    with pytest.raises(StartupError, match="asks for mean"):
        LLM(write_modules(embedder[0], ("Pooling", {"pooling_mode": "mean"})))


@pytest.fixture
def reranker(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["no", "yes"])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        write_checkpoint(tmp_path, "qwen3", tokenizer=tokenizer)
    )

    @torch.inference_mode()
    def expected(*prompts):
        logits = [
            model(torch.tensor([tokenizer.encode(prompt)])).logits[0, -1, [NO, YES]] for prompt in prompts
        ]
        return torch.stack(logits).softmax(1)[:, 1]

    return tmp_path, expected


def card_prompt(
    query, document, instruction="Given a web search query, retrieve relevant passages that answer the query"
):
    return (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
        'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


VLLM = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["no", "yes"]}


@pytest.mark.parametrize("flags", [{"task": "score"}, {"hf_overrides": VLLM}])
def test_a_reranker_gets_its_cards_prompt_and_only_the_document_is_cut(reranker, flags):
    folder, expected = reranker
    with LLM(folder, **FLAGS | flags) as llm:
        assert_close(llm.score("Cats?", TEXTS), expected(*(card_prompt("Cats?", text) for text in TEXTS)))
        assert_close(
            llm.score("{a}", "{b}", instruction="Be fair"), expected(card_prompt("{a}", "{b}", "Be fair"))
        )
        most = len(llm.tokenizer.encode(prompt := card_prompt("Cats?", "abcd")))
        assert_close(llm.score("Cats?", "abcd" * 500, truncate_prompt_tokens=most), expected(prompt))
        with pytest.raises(RequestError, match="truncate_prompt_tokens is not set"):
            llm.score("Cats?", "abcd" * 500)
        with pytest.raises(RequestError, match="can't be cut"):
            llm.score("Cats?" * 100, "abcd", truncate_prompt_tokens=-1)


def test_a_reranker_that_is_found_by_its_files_has_its_template_and_still_generates(reranker):
    folder, expected = reranker
    params = SamplingParams(max_tokens=5, temperature=0)
    with LLM(folder, **FLAGS) as llm:
        before = llm.generate("Hi", params)
    write_modules(folder, ("LogitScore", {"true_token_id": YES, "false_token_id": NO}))
    template = (
        "{% for m in messages %}{{ 'D:' if m.role == 'document' else 'Q:' }}{{ m.content }}{% endfor %}?"
    )
    (folder / "chat_template.jinja").write_text(template)
    with LLM(folder, **FLAGS) as llm:
        assert_close(llm.score("a", ["b", "cd"]), expected("Q:aD:b?", "Q:aD:cd?"))
        assert llm.generate("Hi", params) == before


@pytest.mark.slow
def test_a_reranker_refuses_an_adapter_rather_than_score_without_it(reranker, tmp_path):
    folder, _ = reranker
    write_modules(folder, ("LogitScore", {"true_token_id": YES, "false_token_id": NO}))
    write_adapter(folder, tmp_path / "adapter")
    with Server(folder, "--num-pages", 512, "--lora-modules", f"tuned={tmp_path / 'adapter'}") as server:
        for path, body in (
            ("/score", {"text_1": "a", "text_2": "b"}),
            ("/rerank", {"query": "a", "documents": ["b"]}),
        ):
            replies = [
                server.http.post(path, json=body | model)
                for model in ({}, {"model": "tuned"}, {"model": "x"})
            ]
            assert [reply.status_code for reply in replies] == [200, 400, 404]
