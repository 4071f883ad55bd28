"""Run many conversations at once behind one system prompt; print the time to first token and cache hits."""

import argparse
import functools
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import minisgl
from benchmarks.features.conversations import Conversations, Turn, reusable_tokens
from benchmarks.shapes import SHAPES, write_model
from minisgl.core.messages import Failed, Rejected, Submission, TokenOutput

Client = Iterator[Turn]

_DUMMY_CONTEXT = 16_384
_TEMPERATURE = 0.6
_SILENCE_SECONDS = 600


def on_llm(llm: "minisgl.LLM", workload: Conversations | None = None) -> dict[str, Any]:
    """Measure an `LLM` that is already up. Its prefix cache is empty before and after."""
    workload = workload or Conversations()
    highest = min(workload.highest_token, len(llm.tokenizer) - 1)
    return _measure(functools.partial(_drive_engine, llm), replace(workload, highest_token=highest))


def on_server(port: int, workload: Conversations | None = None) -> dict[str, Any]:
    """Measure a server on this machine, through `/v1/completions`."""

    def drive(clients: list[Client]) -> list[Turn]:
        with ThreadPoolExecutor(len(clients)) as threads:
            return [turn for turns in threads.map(talk, clients) for turn in turns]

    def talk(client: Client) -> list[Turn]:
        with closing(HTTPConnection("127.0.0.1", port, timeout=_SILENCE_SECONDS)) as connection:
            return [_stream(connection, turn) for turn in client]

    return _measure(drive, workload or Conversations())


def _measure(drive: Callable[[list[Client]], list[Turn]], workload: Conversations) -> dict[str, Any]:
    # Another seed, so that the warm-up compiles the kernels and leaves nothing to reuse.
    warm_up = replace(
        workload, turns=2, thought=(1, 2), answer=(1, 2), user=(1, 32), seed=workload.seed + 2**32
    )
    drive(warm_up.clients())
    began = time.perf_counter()
    turns = sorted(drive(workload.clients()), key=lambda turn: turn.sent)
    seconds = time.perf_counter() - began
    prompts, cached = sum(len(turn.prompt) for turn in turns), sum(turn.cached_tokens for turn in turns)
    reusable = list(reusable_tokens((turn.prompt, turn.reply) for turn in turns))
    # The system prompt is most of every prompt, and would hide the loss of a whole conversation.
    own_cached = sum(max(0, turn.cached_tokens - workload.system) for turn in turns)
    own_reusable = sum(max(0, count - workload.system) for count in reusable)
    return {
        "s": round(seconds, 2),
        "tok/s": round(sum(len(turn.reply) for turn in turns) / seconds, 1),
        "first_ttft_ms": _ttft([turn for turn in turns if turn.number == 0]),
        "later_ttft_ms": _ttft([turn for turn in turns if turn.number > 0]),
        "hit_rate": round(cached / prompts, 4),
        "of_reusable": round(cached / max(1, sum(reusable)), 4),
        "of_reusable_history": round(own_cached / max(1, own_reusable), 4),
    }


def _ttft(turns: list[Turn]) -> dict[str, float]:
    ranked = sorted(turn.first_token - turn.sent for turn in turns)
    shares = {"p50": 0.5, "p99": 0.99} if ranked else {}
    return {name: round(1000 * ranked[round(share * (len(ranked) - 1))], 1) for name, share in shares.items()}


def _drive_engine(llm: "minisgl.LLM", clients: list[Client]) -> list[Turn]:
    """`LLM.generate` waits for its slowest request, so this steps an engine of its own, as a server does."""
    from minisgl.engine.engine import Engine  # imports torch

    assert llm._engine
    engine = Engine(llm.config, llm._engine.executor)
    llm._engine = llm._new_engine(engine.executor)  # its cached pages are about to be overwritten
    sent: list[tuple[Client, Turn]] = []  # by request id

    def send_next(client: Client) -> None:
        if turn := next(client, None):
            turn.sent = time.perf_counter()
            params = minisgl.SamplingParams(_TEMPERATURE, max_tokens=turn.max_tokens, ignore_eos=True)
            requests = llm._encoder.encode(Submission(turn.prompt, params, ids=[len(sent)]))
            sent.append((client, turn))
            handle(engine.accept(requests))

    def handle(events: Sequence[object]) -> None:
        now = time.perf_counter()
        for event in events:
            if isinstance(event, Rejected | Failed):
                raise minisgl.RequestError(event.message)
            if isinstance(event, TokenOutput):
                client, turn = sent[event.id]
                turn.first_token, turn.cached_tokens = turn.first_token or now, event.num_cached_tokens
                turn.reply += event.token_ids
                if event.finish_reason:
                    send_next(client)

    try:
        for client in clients:
            send_next(client)
        while not engine.is_idle:
            handle(engine.step())
    finally:
        engine.executor.drain()
    return [turn for _, turn in sent]


def _stream(connection: HTTPConnection, turn: Turn) -> Turn:
    body = {
        "prompt": turn.prompt,
        "max_tokens": turn.max_tokens,
        "temperature": _TEMPERATURE,
        "ignore_eos": True,
        "return_token_ids": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    turn.sent = time.perf_counter()
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise minisgl.RequestError(f"status {response.status}: {response.read().decode()}")
    for line in response:
        if not line.startswith(b"data: {"):
            continue
        chunk = json.loads(line.removeprefix(b"data: "))
        if "error" in chunk:
            raise minisgl.RequestError(str(chunk["error"]))
        for choice in chunk["choices"]:
            turn.first_token = turn.first_token or time.perf_counter()
            turn.reply += choice.get("token_ids") or ()
        if details := (chunk.get("usage") or {}).get("prompt_tokens_details"):
            turn.cached_tokens = details["cached_tokens"]
    return turn


def _on_model(model: str, keywords: dict[str, Any], workload: Conversations) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        defaults: dict[str, Any] = {"model_path": model}
        if shape := SHAPES.get(model):
            write_model(shape, Path(folder))
            defaults = {"model_path": folder, "dummy_weight": True, "max_seq_len_override": _DUMMY_CONTEXT}
        with minisgl.LLM(**defaults | keywords) as llm:
            return on_llm(llm, workload)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features.agent", description=__doc__)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("model", nargs="?", help="a shape with dummy weights, a folder or a hub id")
    target.add_argument("--port", type=int, help="of a running server on 127.0.0.1, in place of a model")
    parser.add_argument("--kwargs", type=json.loads, default={}, help="keywords for LLM, as a JSON object")
    parser.add_argument("--conversations", type=int, default=Conversations.count)
    parser.add_argument("--turns", type=int, default=Conversations.turns)
    parser.add_argument("--system", type=int, default=Conversations.system, help="its prompt's tokens")
    parser.add_argument("--keep-thoughts", action="store_true", help="as Qwen3.8's template does")
    parser.add_argument("--seed", type=int, default=0, help="a repeated seed hits a server's prefix cache")
    arguments = parser.parse_args(argv)
    if min(arguments.conversations, arguments.turns, arguments.system) < 1:
        parser.error("--conversations, --turns and --system take 1 or more")
    if not isinstance(arguments.kwargs, dict) or (arguments.kwargs and not arguments.model):
        parser.error("""--kwargs goes with a model, and takes a JSON object, such as '{"page_size": 16}'""")
    workload = Conversations(
        count=arguments.conversations,
        turns=arguments.turns,
        system=arguments.system,
        keeps_thoughts=arguments.keep_thoughts,
        seed=arguments.seed,
    )
    try:
        if arguments.model:
            figures = _on_model(arguments.model, arguments.kwargs, workload)
        else:
            figures = on_server(arguments.port, workload)
    except (minisgl.StartupError, minisgl.RequestError, OSError) as error:
        sys.exit(f"error: {error}")
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
