"""Embeddings a second: `LLM.embed` and the server, beside sentence-transformers on the same machine."""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from benchmarks.launch import launched
from minisgl import LLM
from minisgl.check.workload import sample_text

# Each has the range of a text's words, and whether all texts come in one call.
_WORKLOADS = (
    ("queries", range(4, 25), True),
    ("passages", range(40, 160), True),
    ("single", range(4, 25), False),
)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features.embeddings", description=__doc__)
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("--dtype", default="float16" if torch.cuda.is_available() else "float32")
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args(argv)
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        parser.error("it needs sentence-transformers: pip install -e '.[references]'")

    model, dtype = arguments.model, arguments.dtype
    theirs = SentenceTransformer(model, model_kwargs={"dtype": dtype})
    # Without the prefix cache, in which a decoder would find each round's texts from the round before.
    with (
        LLM(model, dtype, cache_type="naive") as llm,
        launched(model, "--dtype", dtype, "--cache", "naive") as client,
    ):

        def over_http(texts: list[str]) -> object:
            body = {"input": texts, "encoding_format": "base64", "truncate_prompt_tokens": -1}
            return client.post("/v1/embeddings", json=body).raise_for_status().json()

        ways: dict[str, Callable[[list[str]], object]] = {
            "sentence_transformers": theirs.encode,
            "llm": lambda texts: llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False),
            "server": over_http,
        }
        for name, words, together in _WORKLOADS:
            texts = _texts(arguments.texts, words)
            calls = [texts] if together else [[text] for text in texts]
            # In turn, so that a change in the machine's speed meets all alike.
            rounds = [
                {way: _rate(embed, calls) for way, embed in ways.items()} for _ in range(arguments.rounds)
            ]
            rates = {way: round(statistics.median(one[way] for one in rounds), 1) for way in ways}
            print(json.dumps({"workload": name} | rates), flush=True)


def _texts(count: int, words: range) -> list[str]:
    rng, prose = random.Random(0), sample_text().split()
    starts = rng.choices(range(len(prose) - words.stop), k=count)
    return [" ".join(prose[start : start + rng.choice(words)]) for start in starts]


def _rate(embed: Callable[[list[str]], object], calls: list[list[str]]) -> float:
    embed(calls[0][:8])
    began = time.perf_counter()
    for texts in calls:
        embed(texts)
    return sum(map(len, calls)) / (time.perf_counter() - began)


if __name__ == "__main__":
    main()
