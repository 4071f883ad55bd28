"""Real weights against sentence-transformers, and LangChain's client. They need the extra `references`."""

import pytest
import torch

from minisgl import LLM
from tests.pooling.checkpoints import write_encoder
from tests.servers import Server

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "  Bananas are yellow.\n",
    "",
    "Ünïcödé, 日本語 and 🦊",
    "Berlin is a city of many lakes and parks. " * 90,
]


@pytest.fixture
def reference():
    return pytest.importorskip("sentence_transformers", reason="pip install -e '.[references]'")


@pytest.mark.parametrize(
    "model", [MINILM, "intfloat/e5-small-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]
)
def test_embeddings(reference, model):
    expected = reference.SentenceTransformer(model, device="cpu").encode(TEXTS, convert_to_tensor=True)
    with LLM(model, "float32") as llm:
        torch.testing.assert_close(
            torch.tensor(llm.embed(TEXTS, truncate_prompt_tokens=-1)), expected, atol=1e-5, rtol=0
        )


def test_xlm_roberta(reference):
    model = "FacebookAI/xlm-roberta-base"
    expected = reference.SentenceTransformer(model, device="cpu").encode(TEXTS, convert_to_tensor=True)
    with LLM(model, "float32") as llm:
        torch.testing.assert_close(
            torch.tensor(llm.embed(TEXTS, truncate_prompt_tokens=-1)), expected, atol=1e-4, rtol=0
        )


def test_the_cross_encoder(reference):
    model, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    expected = reference.CrossEncoder(model, device="cpu").predict([(query, text) for text in TEXTS])
    with LLM(model, "float32") as llm:
        scores = llm.score(query, TEXTS, truncate_prompt_tokens=-1)
    assert scores == pytest.approx(expected.tolist(), abs=1e-4) and max(scores) == scores[0]


def test_files_as_sentence_transformers_writes_them_today(reference, tmp_path):
    from sentence_transformers.sentence_transformer import modules

    stages = [
        modules.Transformer(str(write_encoder(tmp_path / "base")), max_seq_length=20),
        modules.Pooling(32, ("max", "mean"), include_prompt=False),
        modules.Dense(64, 12),
        modules.Normalize(),
    ]
    model = reference.SentenceTransformer(modules=stages, prompts={"query": "find "}, device="cpu")
    model.save(str(tmp_path / "saved"))
    texts = ["a cat", "the quick brown fox jumps over the lazy dog"]
    with LLM(tmp_path / "saved", "float32") as llm:
        ours = llm.embed(texts, prompt_name="query", truncate_prompt_tokens=-1)
    torch.testing.assert_close(
        torch.tensor(ours), model.encode(texts, prompt_name="query", convert_to_tensor=True)
    )


def test_langchain(reference):
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings

    with Server(MINILM) as server:
        client = OpenAIEmbeddings(
            base_url=f"{server.url}/v1", api_key="none", check_embedding_ctx_length=False
        )
        store = InMemoryVectorStore.from_texts(TEXTS[:2], client)
        assert store.similarity_search("Which fruit?", k=1)[0].page_content == TEXTS[1]
