"""A stream survives the death of its worker."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from tests.faults import faulty_server
from tests.servers import PATIENCE, Server, is_running, wait_until
from tests.speculation.checkpoints import write_with_eagle3

FLAGS = ("--device", "cpu", "--dtype", "float32", "--num-pages", 1024)
BODY = {"prompt": "Hello", "max_tokens": 60, "ignore_eos": True, "seed": 3, "frequency_penalty": 0.5}


def stream(server, **changes):
    """The text, and the last event."""
    body = BODY | {"stream": True, "stream_options": {"include_usage": True}} | changes
    lines = server.http.post("/v1/completions", json=body).text.split("\n")
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    return "".join(choice["text"] for event in events for choice in event.get("choices", ())), events[-1]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_stream_outlives_a_rank_that_raises_is_killed_and_hangs(tiny_llama, tmp_path, ranks):
    fault = f"""
        if rank == {ranks - 1} and 20 in plan.lengths and once("raise"):
            raise RuntimeError("planted")
        if rank == {ranks - 1} and 35 in plan.lengths and once("kill"):
            os.kill(os.getpid(), 9)
        if rank == {ranks - 1} and 50 in plan.lengths and once("hang"):
            time.sleep(1000)
    """
    flags = (*FLAGS, "--tp", ranks, "--step-timeout", 4, "--max-restarts", 1)
    with faulty_server(tiny_llama, tmp_path, fault, *flags) as server:
        first_ranks = server.children("worker")
        text, last = stream(server)
        assert last["usage"]["completion_tokens"] == 60
        assert text == stream(server)[0]
        assert not any(map(is_running, first_ranks))
        assert len(server.children("worker")) == ranks
        reasons = [line for line in server.log.splitlines() if "Replacing the workers" in line]
    for reason, expected in zip(
        reasons, ["RuntimeError: planted", "signal 9", "--step-timeout 4"], strict=True
    ):
        assert expected in reason


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ngram", "eagle3"])
def test_a_stream_outlives_a_crash_amid_draft_tokens_and_acceptance_is_reported(
    tiny_llama, tmp_path, algorithm
):
    model, flags = tiny_llama, ["--speculative-algorithm", algorithm]
    if algorithm == "eagle3":
        model, drafter, _ = write_with_eagle3(tmp_path / "files")
        flags += ["--speculative-draft-model-path", drafter]
    fault = """
        if plan.draft_tokens and max(plan.lengths) > 25 and once("kill"):
            os.kill(os.getpid(), 9)
    """
    repetitive = {"logit_bias": {65: 14, 66: 12}, "max_tokens": 90, "frequency_penalty": 0.01}
    with faulty_server(model, tmp_path, fault, *FLAGS, *flags) as server:
        text, last = stream(server, **repetitive)
        assert last["usage"]["completion_tokens"] == 90
        assert text == stream(server, **repetitive)[0]
        assert "Replacing the workers" in server.log
        wait_until(lambda: re.search(r"accepted [1-9]\d* of \d+ proposed", server.log), "the status line")
        metrics = server.http.get("/metrics").text
    totals = dict(re.findall(r"^minisgl_(\w+)_tokens_total (\S+)", metrics, re.MULTILINE))
    assert 0 < float(totals["accepted"]) < float(totals["proposed"])


def test_a_request_that_crashes_alone_is_failed_and_the_others_finish(tiny_llama, tmp_path):
    fault = """
        if 290 in plan.prompt_tokens:
            raise RuntimeError("planted")
    """
    flags = (*FLAGS, "--max-restarts", 2)  # finding the culprit takes both
    with faulty_server(tiny_llama, tmp_path, fault, *flags) as server, ThreadPoolExecutor() as pool:
        expected = stream(server, max_tokens=400)[0]
        innocent = pool.submit(stream, server, max_tokens=400)
        _, last = stream(server, prompt=[1, 290])
        assert "crashed the workers even when it ran alone" in last["error"]["message"]
        assert innocent.result()[0] == expected == stream(server, max_tokens=400)[0]


@pytest.mark.slow
def test_after_too_many_restarts_every_client_gets_an_error_and_the_server_exits(tiny_llama, tmp_path):
    with faulty_server(
        tiny_llama, tmp_path, "raise OSError('planted')", *FLAGS, "--max-restarts", 1
    ) as server:
        assert "planted (after 1 restarts in a row)" in stream(server)[1]["error"]["message"]
        assert server.process.wait(PATIENCE) == 1


@pytest.mark.slow
def test_a_device_on_which_every_step_fails_gets_no_request_blamed(tiny_llama, tmp_path):
    with faulty_server(
        tiny_llama, tmp_path, "raise OSError('planted')", *FLAGS, "--max-restarts", 2
    ) as server:
        error = stream(server)[1]["error"]
        assert error["code"] == 503 and "planted (after 2 restarts in a row)" in error["message"]
        assert server.process.wait(PATIENCE) == 1


@pytest.mark.slow
def test_a_restart_needs_neither_the_log_nor_the_old_temporary_folder(tiny_llama):
    with (
        tempfile.TemporaryDirectory() as temp,
        Server(tiny_llama, *FLAGS, env={"TMPDIR": temp}, wait=False, stderr=subprocess.PIPE) as server,
    ):
        lines = (line.decode() for line in server.process.stderr)
        url = next(line for line in lines if "Ready at" in line).split()[-1]
        with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as server.http:
            expected = stream(server)[0]
            server.process.stderr.close()
            shutil.rmtree(temp)
            server.children("worker")[0].kill()
            assert stream(server)[0] == expected
        server.stop()
        assert server.process.returncode == 0
        assert not [name for name in os.listdir(temp) if name.startswith("minisgl")]


def test_an_idle_worker_is_replaced_and_no_frozen_child_outlives_a_killed_server(tiny_llama):
    with Server(tiny_llama, *FLAGS) as server:
        server.children("worker")[0].kill()
        wait_until(lambda: server.http.get("/health").status_code == 503, "the health check to fail")
        assert stream(server)[1]["usage"]["completion_tokens"] == 60
        assert server.http.get("/health").status_code == 200
        children = server.children()
        for child in children:
            child.suspend()
        server.process.kill()
        wait_until(lambda: not any(map(is_running, children)), "the children to end")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_stream_outlives_a_device_side_assert(tiny_llama, tmp_path):
    fault = """
        if 30 in plan.lengths and once("assert"):
            torch.zeros(1, device="cuda")[torch.full((1,), 5, device="cuda")]
    """
    with faulty_server(tiny_llama, tmp_path, fault, *FLAGS[2:], "--graph", 1) as server:
        text, last = stream(server)
        assert (text, last["usage"]["completion_tokens"]) == (stream(server)[0], 60)
        assert "device-side assert" in server.log and server.log.count("The workers are back") == 1
