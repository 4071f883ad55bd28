"""/v1/embeddings, /v1/rerank and /score."""

import openai
import pytest
import torch
import transformers

from minisgl import LLM
from tests.pooling.checkpoints import write_encoder
from tests.servers import Server

TEXTS = ["a cat", "the quick brown fox", "dogs"]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """An embedding model's and a reranker's, each with what `LLM` makes of the texts."""
    first = write_encoder(tmp_path_factory.mktemp("embedder"))
    second = write_encoder(
        tmp_path_factory.mktemp("reranker"), kind=transformers.AutoModelForSequenceClassification
    )
    flags = "--dtype", "float32"
    with (
        Server(first, *flags, "--api-key", "key", wait=False) as embedder,
        Server(second, *flags) as reranker,
    ):
        embedder.wait_until_ready()
        with LLM(first, "float32") as one, LLM(second, "float32") as other:
            embedder.expected, reranker.expected = one.embed(TEXTS), other.score("pets", TEXTS)
        embedder.http.headers["Authorization"] = "Bearer key"
        yield embedder, reranker


def test_embeddings_through_the_sdk(servers):
    server = servers[0]
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0)
    for fields in {}, {"encoding_format": "float"}:  # the SDK asks for base64 by default
        reply = client.embeddings.create(model="any", input=TEXTS * 200, **fields)
        torch.testing.assert_close(
            [one.embedding for one in reply.data], server.expected * 200, atol=1e-5, rtol=0
        )
        assert reply.usage.prompt_tokens == 200 * (6 + 18 + 6) and reply.data[-1].index == 599
    for given in "a cat", [0, 4, 6, 4, 23, 2], [[0, 4, 6, 4, 23, 2]]:
        (one,) = client.embeddings.create(model="any", input=given, dimensions=8).data
        assert one.embedding == pytest.approx(server.expected[0][:8], abs=1e-5)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").embeddings.create(model="any", input="a")
    assert 'minisgl_requests_total{outcome="finished"} 0' not in server.http.get("/metrics").text
    assert server.http.get("/model_info").json()["is_generation"] is False


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": ["a", 1]}, "input"),
        ({"input": ["a", []]}, "input[1]"),
        ({"input": ["a", "b" * 39]}, "input[1]"),
        ({"input": [5000]}, "input"),
        ({"input": "a", "dimensions": 33}, "dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "truncate_prompt_tokens": 41}, "truncate_prompt_tokens"),
        ({"input": "a", "input_type": "query"}, "prompt_name"),
        ({"input": "a", "add_special_tokens": False}, "add_special_tokens"),
    ],
)
def test_bad_embedding_requests(servers, body, param):
    reply = servers[0].http.post("/v1/embeddings", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_puts_the_best_first(servers, path):
    server, body = servers[1], {"query": "pets", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 2}
    best = sorted(range(3), key=lambda index: -server.expected[index])[:2]
    assert server.http.post(path, json=body).json()["results"] == [
        {
            "index": at,
            "relevance_score": pytest.approx(server.expected[at], abs=1e-5),
            "document": {"text": TEXTS[at]},
        }
        for at in best
    ]
    body = {"query": "pets", "documents": ["dogs" * 99], "max_tokens_per_doc": 4, "return_documents": False}
    (result,) = server.http.post(path, json=body).json()["results"]
    assert result == {"index": 0, "relevance_score": pytest.approx(server.expected[2], abs=1e-5)}


def test_score_under_both_sets_of_names(servers):
    server = servers[1]
    for body in {"text_1": "pets", "text_2": TEXTS}, {"queries": ["pets"] * 3, "documents": TEXTS}:
        scores = [one["score"] for one in server.http.post("/score", json=body).json()["data"]]
        assert scores == pytest.approx(server.expected, abs=1e-5)
    for body in {}, {"text_1": "a"}, {"text_2": "a"}, {"text_1": ["a", "b"], "text_2": TEXTS}:
        assert server.http.post("/score", json=body).status_code == 400


def test_a_route_says_which_kind_of_model_it_needs(servers):
    embedder, reranker = servers
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    for server, path, body, needed in [
        (embedder, "/v1/rerank", {"query": "a", "documents": ["b"]}, "a reranker"),
        (embedder, "/v1/chat/completions", chat | {"stream": True}, "a model that generates text"),
        (reranker, "/v1/completions", {"prompt": "a"}, "a model that generates text"),
        (reranker, "/v1/embeddings", {"input": "a"}, "an embedding model"),
    ]:
        reply = server.http.post(path, json=body)
        assert reply.status_code == 400 and f"this needs {needed}, but" in reply.text


@pytest.mark.slow
def test_a_request_outlives_the_worker(servers):
    server = servers[0]
    server.children("worker")[0].kill()
    data = server.http.post("/v1/embeddings", json={"input": TEXTS}).json()["data"]
    torch.testing.assert_close([one["embedding"] for one in data], server.expected, atol=1e-5, rtol=0)
