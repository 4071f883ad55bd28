"""The benchmarks still run, and still measure what the published figures measured."""

import json
import re
import sys
from dataclasses import replace

import pytest

from benchmarks import offline, online, scaling
from benchmarks.features import agent, speculation, structured
from benchmarks.features.conversations import Conversations, reusable_tokens
from benchmarks.reliability import chaos, footprint, soak
from benchmarks.roofline import card_here, least_seconds
from benchmarks.shapes import SHAPES, Shape, write_model
from benchmarks.workloads import WORKLOADS, Lengths, Workload
from minisgl import LLM
from tests.servers import Server, wait_until

TINY = Shape(hidden_size=32, layers=1, heads=2, kv_heads=1, head_dim=16, mlp_size=32, vocab_size=10_001)
FEW_AGENTS = Conversations(count=3, turns=3, system=100, user=(20, 30), thought=(2, 4), answer=(2, 4))


def printed_rows(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def assert_quotient(figure, digits, dividend, divisor, divisor_digits):
    """Check that `figure` is dividend / divisor, as far as the rounding of the printed figures allows."""
    slack, divisor_slack = 0.5 * 10**-digits, 0.5 * 10**-divisor_digits
    assert (figure - slack) * (divisor - divisor_slack) <= dividend
    assert dividend <= (figure + slack) * (divisor + divisor_slack)


def counted(server, name):
    return float(re.search(rf"^minisgl_{name}_total (\S+)", server.http.get("/metrics").text, re.M)[1])


@pytest.mark.parametrize(
    ("shape", "name", "tokens_per_second"),
    [
        ("qwen3-0.6b", "batch", 25_373),
        ("qwen3-14b", "batch", 6_526),
        ("qwen3-8b", "single", 197),
        ("qwen3-8b", "small", 2_628),
        ("qwen3-8b", "prefix", 16_169),
        ("qwen3-8b-awq", "single", 611),
        ("qwen3-8b-nvfp4", "single", 576),
        ("qwen3-30b-a3b-awq", "single", 1_429),
        ("qwen3.5-27b", "single", 58),
        ("qwen3.5-35b-a3b-fp8", "single", 828),
        ("qwen3.5-35b-a3b-fp8", "batch", 7_869),
        ("gemma-4-26b-a4b", "single", 385),
        ("gemma-4-31b", "prefix", 3_875),
        ("gpt-oss-20b", "single", 804),
        ("gpt-oss-20b", "batch", 21_470),
        ("gpt-oss-120b", "single", 588),
    ],
)
def test_workloads_and_shapes_give_the_published_roofline(shape, name, tokens_per_second):
    workload = WORKLOADS[name]
    assert round(workload.output_tokens / least_seconds(SHAPES[shape], workload)) == tokens_per_second


def test_offline_with_a_shape(monkeypatch, capsys):
    monkeypatch.setattr(offline, "SHAPES", {"tiny": replace(TINY, vocab_size=300)})
    offline.main(["tiny", "--only", "small,ttft-128", "--kwargs", '{"num_pages": 16384}'])
    rows = printed_rows(capsys)
    assert [row["workload"] for row in rows] == ["start", "small", "ttft-128"]
    assert rows[1].keys() == {"model", "workload", "s", "tok/s", "of_roofline"}
    for row, tokens in zip(rows[1:], (16 * 256, 1), strict=True):
        assert_quotient(row["tok/s"], 1, tokens, row["s"], 4)
        roofline = least_seconds(offline.SHAPES["tiny"], WORKLOADS[row["workload"]], card_here())
        assert_quotient(row["of_roofline"], 3, roofline, row["s"], 4)


def test_offline_skips_what_a_real_model_has_no_room_for(tiny_llama, capsys):
    offline.main([str(tiny_llama), "--only", "ttft-8k,ttft-128", "--kwargs", '{"num_pages": 1024}'])
    _, too_long, short = printed_rows(capsys)
    assert "context" in too_long["skipped"]
    assert "tok/s" not in too_long and "of_roofline" not in short
    assert_quotient(short["tok/s"], 1, 1, short["s"], 4)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--mixed"]], ids=["dense", "mixed"])
def test_a_short_chaos_run_loses_nothing(capsys, flags):
    chaos.main(["--requests", "150", "--faults", "2", *flags])
    [row] = printed_rows(capsys)
    assert row["equal"] + row["disconnected"] == 150
    assert row["equal"] > 120 and row["restarts"] == 2
    assert row["kv_tokens_held"] == 0


@pytest.mark.slow
def test_soak(capsys):
    soak.main(["--requests", "50"])
    [row] = printed_rows(capsys)
    sizes = row["resident_gb"]
    assert len(sizes) == 10
    assert all(0.1 < size < 10 for size in sizes)  # torch alone takes more than the least
    assert row["growth_percent"] == pytest.approx(100 * (max(sizes) - sizes[0]) / sizes[0], abs=0.051)
    assert row["growth_percent"] < 10


def test_scaling(monkeypatch, capsys):
    monkeypatch.setattr(scaling, "SHAPES", {"tiny": replace(TINY, vocab_size=300)})
    monkeypatch.setattr(scaling, "_CASES", [(2, Lengths(8, 4)), (20, Lengths(8, 4))])
    scaling.main(["tiny"])
    rows = printed_rows(capsys)
    assert [row["requests"] for row in rows] == [2, 20]
    assert all(row["ms/step"] == pytest.approx(1000 * row["s"] / 4, abs=0.2) for row in rows)
    for row in rows:
        roofline = least_seconds(
            scaling.SHAPES["tiny"], Workload((Lengths(8, 4),) * row["requests"]), card_here()
        )
        assert_quotient(row["of_roofline"], 3, roofline, row["s"], 3)
    assert 0.1 < rows[0]["host_peak_gb"] <= rows[1]["host_peak_gb"] < 100


@pytest.mark.slow
def test_online_and_agent_on_a_server(tmp_path, capsys):
    write_model(TINY, tmp_path)
    with Server(tmp_path, "--dummy-weight", "--num-pages", 8192) as server:
        online.main(["--port", server.url.rpartition(":")[2], "--requests", "3", "--rate", "100"])
        tokens = sum(arrival.max_tokens for arrival in online.draw_arrivals(3, 100, 6000, 0))
        wait_until(lambda: counted(server, "output_tokens") == tokens, "the server to count each token")
        agents = agent.on_server(int(server.url.rpartition(":")[2]), FEW_AGENTS)
    assert_all_was_reused(agents)
    [row] = printed_rows(capsys)
    assert 0.9 < row["chunks/token"] <= 1
    for name in ("ttft_ms", "gap_ms", "total_ms"):
        assert 0 <= row[name]["p50"] <= row[name]["p99"] <= row[name]["p99.9"]
    assert 0 < row["ttft_ms"]["p50"] < row["total_ms"]["p50"]
    assert row["gap_ms"]["p50"] < row["total_ms"]["p50"]
    assert row["tok/s"] - 1 < 1000 * tokens / row["total_ms"]["p50"]  # the run outlasts any of its requests


def assert_all_was_reused(row):
    assert 0.6 < row["hit_rate"] < 0.8
    assert 0.9 < row["of_reusable"] <= 1 and 0.7 < row["of_reusable_history"] <= row["of_reusable"]
    for name in ("first_ttft_ms", "later_ttft_ms"):
        assert 0 < row[name]["p50"] <= row[name]["p99"] <= 1000 * row["s"] + 5


def test_agent_on_an_llm_that_goes_on_working(tiny_llama):
    with LLM(tiny_llama, num_pages=2048) as llm:
        before = llm.generate("Hello " * 9, {"temperature": 0, "max_tokens": 4})
        assert_all_was_reused(agent.on_llm(llm, FEW_AGENTS))
        assert llm.generate("Hello " * 9, {"temperature": 0, "max_tokens": 4}) == before


def test_agent_finds_no_reuse_without_a_prefix_cache(tiny_llama, capsys):
    keywords = '{"num_pages": 1024, "cache_type": "naive"}'
    agent.main(
        [str(tiny_llama), "--conversations", "2", "--turns", "1", "--system", "9", "--kwargs", keywords]
    )
    [row] = printed_rows(capsys)
    assert row["hit_rate"] == row["of_reusable"] == 0 and row["later_ttft_ms"] == {}


def test_reusable_tokens_are_those_that_were_computed():
    exchanges = [([1, 2, 3], [4, 5]), ([1, 2, 3], [6]), ([1, 2, 3, 4, 5, 6], [7]), ([1, 9, 3], [4])]
    assert list(reusable_tokens(exchanges)) == [0, 2, 4, 1]


@pytest.mark.parametrize("keeps", [False, True])
def test_a_dropped_thought_parts_the_next_prompt_before_the_end_of_the_last(keeps):
    turns = []
    for turn in replace(FEW_AGENTS, keeps_thoughts=keeps).clients()[0]:
        turn.reply = [20_000] * turn.max_tokens
        turns.append(turn)
    reusable = [len(turn.prompt) + (turn.max_tokens - 1 if keeps else -2) for turn in turns[:-1]]
    assert list(reusable_tokens((turn.prompt, turn.reply) for turn in turns)) == [0, *reusable]


@pytest.mark.slow
def test_structured_on_a_shape_with_a_borrowed_tokenizer(tiny_llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(structured, "_TOKENS", 12)
    write_model(TINY, tmp_path, str(tiny_llama))
    with Server(tmp_path, "--dummy-weight", "--num-pages", 1024) as server:
        structured.main(["--url", server.url])
        tokens = 3 * 4 * 16 * 12  # cases, runs with the warm-up, streams, tokens
        wait_until(lambda: counted(server, "output_tokens") == tokens, "the server to count each token")
    plain, *_ = rows = printed_rows(capsys)
    assert [row["case"] for row in rows] == ["no schema", "free strings", "bounded strings"]
    assert plain["kept"] == 1
    for row in rows:
        rounding = 0.001 + (1 + row["kept"]) / plain["tok/s"]
        assert row["kept"] == pytest.approx(row["tok/s"] / plain["tok/s"], abs=rounding)


def test_speculation_runs_three_engines_on_one_model(tiny_llama, capsys):
    models = ["--model", str(tiny_llama), "--draft", str(tiny_llama)]
    speculation.main([*models, "--task", "open chat", "--max-tokens", "30"])
    _, *rows = printed_rows(capsys)
    assert [(row["algorithm"], row["tokens"]) for row in rows] == [(None, 30), ("ngram", 30), ("draft", 30)]
    plain, ngram, draft = rows
    assert (plain["proposed"], plain["gain"]) == (0, 1) and draft["same"]
    assert draft["proposed"] == 0  # a draft that costs as much as the model never pays
    assert ngram["same"]
    for row in rows:
        assert row["accepted"] <= min(row["proposed"], row["tokens"])
        assert row["gain"] == pytest.approx(row["tok/s"] / plain["tok/s"], rel=0.01, abs=0.01)


def test_a_shape_is_not_written_over_a_real_model(tmp_path):
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(SystemExit, match="holds a real model"):
        write_model(TINY, tmp_path)
    assert not (tmp_path / "config.json").exists()


def test_online_without_aiohttp_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    monkeypatch.delitem(sys.modules, "benchmarks.online")
    with pytest.raises(SystemExit, match=r'pip install "\.\[bench\]"'):
        __import__("benchmarks.online")


@pytest.mark.slow
def test_footprint(tiny_llama, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", Server(tiny_llama).env["PYTHONPATH"])
    footprint.main([str(tiny_llama), "--num-pages", "1024"])
    [row] = printed_rows(capsys)
    assert row["kv_tokens"] == 1024
    assert 0 < row["ready_s"] <= row["first_token_s"]
    assert 0.1 < row["idle_gb"] < 10  # torch alone takes more than the least
    # A tiny model's cache and activations are small beside the libraries.
    assert [row["peak_gb"], row["after_gb"]] == pytest.approx([row["idle_gb"]] * 2, rel=0.5)
