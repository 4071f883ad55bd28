"""Tensor parallelism with real processes, over Gloo."""

import contextlib
import ipaddress
import socket
import subprocess
import sys

import psutil
import pytest
import torch

from minisgl import LLM, EngineError, SamplingParams, StartupError
from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.checkpoint.weights.loader import fill_at_random
from minisgl.config import Config
from minisgl.distributed.group import Group
from minisgl.layers.weights import Runtime
from minisgl.models.decoder import Decoder
from tests.checkpoints import MOE, write_checkpoint
from tests.mistral_files import write_mistral_files
from tests.quantising import held_pieces, write_quantised_models
from tests.ranks import check_collectives, on_ranks
from tests.reference import errors_against_float32, random_prompts, run_and_record
from tests.servers import Server, is_running, wait_until

PROMPTS = random_prompts([1, 40, 7, 33, 16], vocab=301, shared=32)
SMALL = {"dtype": "float32", "device": "cpu", "num_pages": 512, "max_running_requests": 4}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "intermediate_size": 97},
    "qwen3_moe": MOE | {"tie_word_embeddings": True},
}


@pytest.fixture(scope="module")
def one_kv_head(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("one-kv-head"), num_key_value_heads=1)


def collectives_then_models(config, folders, group):
    assert check_collectives(config, "cpu", group)
    configs = [Config(str(folder), tensor_parallel_size=group.size, **SMALL) for folder in folders]
    return [run_and_record(config, PROMPTS, [3, 4, 5, 6, 7], group) for config in configs]


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_dense_sparse_and_quantised_logits_equal_transformers_on_every_rank(tmp_path, size):
    folders = [write_checkpoint(tmp_path / family, family, **sizes) for family, sizes in MODELS.items()]
    twins, folders = zip(
        *zip(folders, folders, strict=True),
        *write_quantised_models(tmp_path).values(),
        write_mistral_files(tmp_path),
        strict=True,
    )
    config = Config(str(folders[0]), tensor_parallel_size=size, **SMALL)
    first, *others = on_ranks(config, collectives_then_models, folders)
    for twin, recorded in zip(twins, first, strict=True):
        assert errors_against_float32(twin, PROMPTS, *recorded)[0] < 1e-5
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_llm_on_two_ranks_equals_one_through_aborts_and_a_ctrl_c_and_ends_when_a_rank_dies(
    one_kv_head, monkeypatch
):
    params = [SamplingParams(1.0, seed=i, max_tokens=12 + 9 * i, ignore_eos=True) for i in range(5)]
    with LLM(one_kv_head, **SMALL) as llm:
        text = llm.generate(PROMPTS, params)[3]["text"]
        params[3].stop = [next(letter for letter in text if letter.isascii())]  # an abort, in mid-batch
        expected = [
            (output["token_ids"], output["finish_reason"]) for output in llm.generate(PROMPTS, params)
        ]
    assert expected[3][1] == "stop"

    def interrupt(_):
        raise KeyboardInterrupt

    with LLM(one_kv_head, tp=2, **SMALL) as llm:
        ranks = [psutil.Process(child.process.pid) for child in llm._engine.executor.children]
        monkeypatch.setattr(llm._engine.scheduler, "commit", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPTS, params)
        outputs = llm.generate(PROMPTS, params)
        assert [(output["token_ids"], output["finish_reason"]) for output in outputs] == expected

        ranks[1].kill()
        with pytest.raises(EngineError, match="rank 1 died: signal 9"):
            llm.generate(PROMPTS, params)
        assert not any(map(is_running, ranks))


def adjacent_free_ports():
    while True:
        with socket.socket() as first, socket.socket() as second, contextlib.suppress(OSError, OverflowError):
            first.bind(("127.0.0.1", 0))
            second.bind(("127.0.0.1", first.getsockname()[1] + 1))
            return first.getsockname()[1], second.getsockname()[1]


@pytest.mark.slow
def test_two_servers_on_adjacent_ports_share_nothing_and_listen_only_on_loopback(one_kv_head):
    body = {"prompt": "Hello", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(Server(one_kv_head, "--tp", 2, "--device", "cpu", "--port", port, wait=False))
            for port in adjacent_free_ports()
        ]
        for server in servers:
            server.wait_until_ready()
        replies = [server.http.post("/v1/completions", json=body).json() for server in servers]
        assert replies[0]["choices"] == replies[1]["choices"]
        assert replies[0]["usage"]["completion_tokens"] == 8
        assert servers[0].log.count("Memory:") == 1
        listening = [
            connection.laddr.ip
            for child in servers[0].children()
            for connection in child.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert listening and all(ipaddress.ip_address(address).is_loopback for address in listening)


@pytest.mark.slow
def test_a_rank_that_fails_to_start_takes_the_others_down_and_its_error_is_shown(one_kv_head, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if sys.orig_argv[-1] == 'worker':\n"
        "    from minisgl.checkpoint.weights import loader\n"
        "    def load(model, *_):\n"
        "        if model.head.group.rank == 1:\n"
        "            raise OSError('the disk is on fire')\n"
        "    loader.load_weights = load\n"
    )
    server = Server(one_kv_head, "--tp", 2, "--device", "cpu", wait=False)
    server.env["PYTHONPATH"] += f":{tmp_path}"
    with server:
        ranks = wait_until(lambda: len(found := server.children("worker")) == 2 and found, "the ranks")
        assert server.process.wait(120) == 1
        assert server.log.splitlines()[-1].endswith("rank 1 died: OSError: the disk is on fire")
        assert server.log.count("Traceback") == 1
    assert not any(map(is_running, ranks))


def test_the_rendezvous_times_out(tmp_path):
    script = (
        "import os, sys, torch\n"
        "from minisgl.config import Config\n"
        "from minisgl.distributed.rendezvous import join_group\n"
        "try:\n"
        "    join_group(Config('any', tensor_parallel_size=2), 0, torch.device('cpu'), sys.argv[1], 0.2)\n"
        "except ValueError as error:\n"
        "    print(error, flush=True)\n"
        "os._exit(0)\n"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert "rank 0 did not reach the other ranks within 0.2 s" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tp": 3}, "3 does not divide this model's 4 heads and 2 KV heads evenly; it takes 1, 2, 4$"),
        ({"tp": 8}, "it takes 1, 2, 4$"),
        ({"tp": 2, "gpu_ids": "0"}, "--gpu-ids takes a GPU's number for each of the 2 ranks"),
        ({"tp": 2, "gpu_ids": [0, -1]}, "--gpu-ids takes"),
        ({"gpu_ids": [0], "device": "cpu"}, "--gpu-ids needs a CUDA GPU"),
        ({"moe_backend": "fused", "device": "cpu"}, "--moe-backend fused needs a CUDA GPU"),
    ],
)
def test_refusals(tiny_llama, flags, message):
    with pytest.raises(StartupError, match=message):
        LLM(tiny_llama, **flags)


def test_more_ranks_than_gpus_is_refused_with_the_counts_that_work(tiny_llama, monkeypatch):
    from minisgl.worker.runtime import choose_device

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    config = Config(str(tiny_llama), tensor_parallel_size=4)
    with pytest.raises(StartupError, match=r"exceeds the number of GPUs, 3; here it takes 1, 2$"):
        choose_device(config, open_checkpoint(config).spec, 0)


def test_ranks_hold_only_their_share_and_draw_the_same_dummy_weights_where_they_overlap(tmp_path):
    spec = open_checkpoint(Config(str(write_checkpoint(tmp_path, "qwen3_moe", **MOE)))).spec
    device, held = torch.device("cpu"), []
    for rank in range(4):
        fill_at_random(model := Decoder(spec, Runtime(device, torch.float32, Group(rank, 4))), device)
        held.append(
            {piece.name.removeprefix("model.layers.1."): part for piece, part in held_pieces(model).items()}
        )
    assert [len(parts["lm_head.weight"]) for parts in held] == [76, 76, 76, 73]
    assert [parts["mlp.experts.5.down_proj.weight"].shape[1] for parts in held] == [9, 9, 9, 10]
    for name, same in [
        ("mlp.gate.weight", [True, True, True]),
        ("self_attn.k_proj.weight", [True, False, False]),
        ("self_attn.q_proj.weight", [False, False, False]),
    ]:
        assert [torch.equal(held[0][name], parts[name]) for parts in held[1:]] == same
