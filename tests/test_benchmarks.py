"""The benchmarks still run, and still measure what the published figures measured."""

import json
import sys
from dataclasses import replace

import pytest

from benchmarks import chaos, footprint, offline, online, scaling, soak, speculation, structured
from benchmarks.roofline import least_seconds
from benchmarks.shapes import SHAPES, Shape, write_model
from benchmarks.workloads import WORKLOADS, Lengths
from tests.servers import Server

TINY = Shape(hidden_size=32, layers=1, heads=2, kv_heads=1, head_dim=16, mlp_size=32, vocab_size=10_001)


def printed_rows(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("shape", "name", "tokens_per_second"),
    [
        ("qwen3-0.6b", "batch", 25_373),
        ("qwen3-14b", "batch", 6_526),
        ("qwen3-8b", "single", 197),
        ("qwen3-8b", "small", 2_628),
        ("qwen3-8b", "prefix", 16_169),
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


def test_offline_skips_what_a_real_model_has_no_room_for(tiny_llama, capsys):
    offline.main([str(tiny_llama), "--only", "ttft-8k,ttft-128", "--kwargs", '{"num_pages": 1024}'])
    _, too_long, short = printed_rows(capsys)
    assert "context" in too_long["skipped"]
    assert "tok/s" in short


def test_a_short_chaos_run_loses_nothing(capsys):
    chaos.main(["--requests", "150", "--faults", "2"])
    [row] = printed_rows(capsys)
    assert row["equal"] + row["disconnected"] == 150
    assert row["equal"] > 120 and row["restarts"] == 2


def test_soak(capsys):
    soak.main(["--requests", "50"])
    assert len(printed_rows(capsys)[0]["resident_gb"]) == 10


def test_scaling(monkeypatch, capsys):
    monkeypatch.setattr(scaling, "SHAPES", {"tiny": replace(TINY, vocab_size=300)})
    monkeypatch.setattr(scaling, "_CASES", [(2, Lengths(8, 4)), (20, Lengths(8, 4))])
    scaling.main(["tiny"])
    rows = printed_rows(capsys)
    assert [row["requests"] for row in rows] == [2, 20]
    assert all(row["ms/step"] == pytest.approx(1000 * row["s"] / 4, abs=0.2) for row in rows)


def test_online(tmp_path, capsys):
    write_model(TINY, tmp_path)
    with Server(tmp_path, "--dummy-weight", "--num-pages", 8192) as server:
        online.main(["--port", server.url.rpartition(":")[2], "--requests", "3", "--rate", "100"])
    [row] = printed_rows(capsys)
    assert row["chunks/token"] > 0.9
    assert all(row[name].keys() == {"p50", "p99", "p99.9"} for name in ("ttft_ms", "gap_ms", "total_ms"))


def test_structured_on_a_shape_with_a_borrowed_tokenizer(tiny_llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(structured, "_TOKENS", 12)
    write_model(TINY, tmp_path, str(tiny_llama))
    with Server(tmp_path, "--dummy-weight", "--num-pages", 1024) as server:
        structured.main(["--url", server.url])
    assert [row["case"] for row in printed_rows(capsys)] == ["no schema", "free strings", "bounded strings"]


def test_speculation_runs_three_engines_on_one_model(tiny_llama, capsys):
    models = ["--model", str(tiny_llama), "--draft", str(tiny_llama)]
    speculation.main([*models, "--task", "open chat", "--max-tokens", "30"])
    _, *rows = printed_rows(capsys)
    assert [(row["algorithm"], row["tokens"]) for row in rows] == [(None, 30), ("ngram", 30), ("draft", 30)]
    assert rows[0]["proposed"] == 0 and rows[2]["same"]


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


def test_footprint(tiny_llama, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", Server(tiny_llama).env["PYTHONPATH"])
    footprint.main([str(tiny_llama), "--num-pages", "1024"])
    [row] = printed_rows(capsys)
    assert row["kv_tokens"] == 1024
    assert row["peak_gb"] > 0
