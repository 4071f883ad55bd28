"""Adapters, new weights, pausing and aborting over HTTP, also across a worker's death."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.hubs import MODEL, environment, running_hub
from tests.reference import random_prompts
from tests.servers import Server, wait_until
from tests.training.adapters import load, write_adapter
from tests.training.test_weights import Q, tensors_of, trained

(PROMPT,) = random_prompts([20])
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0}
ENDLESS = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 100_000}


@pytest.fixture(scope="module")
def files(tiny_llama, tmp_path_factory):
    """A folder with an adapter and new weights, and what each answers to PROMPT."""
    root = tmp_path_factory.mktemp("training")
    models = {"base": load(tiny_llama), "new": load(trained(tiny_llama, root / "new"))}
    models["adapter"] = write_adapter(tiny_llama, root / "adapter")
    answers = {name: greedy(model, PROMPT) for name, model in models.items()}
    assert len(set(map(tuple, answers.values()))) == 3
    return root, answers


@torch.no_grad()
def greedy(model, prompt, count=8):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def started(tiny_llama, root, *flags):
    flags = "--dtype", "float32", "--num-pages", 4096, "--served-model-name", "base", *flags
    return Server(
        tiny_llama, *flags, "--allow-runtime-updates", "--lora-modules", f"first={root / 'adapter'}"
    )


@pytest.fixture(scope="module")
def shared_server(tiny_llama, files):
    with started(tiny_llama, files[0], "--context-length", 4096) as server:
        yield server


@pytest.fixture
def server(shared_server, tiny_llama):
    yield shared_server
    post(shared_server, "/continue_generation")
    post(shared_server, "/update_weights_from_disk", model_path=str(tiny_llama))


def post(server, path, status=200, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == status, reply.text
    return reply.json()


def generate(server, status=200, **fields):
    sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    return post(server, "/generate", status, **{"input_ids": PROMPT, "sampling_params": sampling} | fields)


@contextmanager
def running(server, **fields):
    """Yields the first event of an endless stream, and an iterator over the others."""
    body = {"input_ids": PROMPT, "sampling_params": ENDLESS, "stream": True} | fields
    with server.http.stream("POST", "/generate", json=body) as reply:
        events = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))
        yield next(events), events


def kill_worker(server, then="The workers are back"):
    count = server.log.count(then)
    worker = next(
        one for one in server.http.get("/server_info").json()["processes"] if one["role"] == "worker"
    )
    next(child for child in server.children() if child.pid == worker["pid"]).kill()
    wait_until(lambda: server.log.count(then) > count, then)


def test_an_adapter_is_a_model_in_every_protocol(server, files):
    listed = server.http.get("/v1/models").json()["data"]
    assert [(one["id"], one.get("parent")) for one in listed] == [("base", None), ("first", "base")]
    both = generate(server, input_ids=[PROMPT] * 2, lora_path=["first", None])
    assert [one["output_ids"] for one in both] == [files[1]["adapter"], files[1]["base"]]
    for path, body, key in (
        ("/v1/chat/completions", CHAT, "choices"),
        ("/v1/completions", {"prompt": PROMPT, "temperature": 0}, "choices"),
        ("/v1/messages", CHAT, "content"),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 16, "temperature": 0}, "output"),
    ):
        replies = [post(server, path, **body, model=model) for model in ("base", "first", "base:first")]
        assert [reply["model"] for reply in replies] == ["base", "first", "first"]
        base, first, same = (reply[key][0].get("content", reply[key]) for reply in replies)
        assert base != first == same
        assert "frist" in post(server, path, 404, **body, model="frist")["error"]["message"]


def test_a_request_keeps_its_adapter_when_that_is_unloaded(server, files, tiny_llama):
    path, expected = str(files[0] / "adapter"), files[1]["adapter"]
    post(server, "/v1/load_lora_adapter", lora_name="second", lora_path=path)
    assert (
        "already" in post(server, "/v1/load_lora_adapter", 400, lora_name="second", lora_path=path)["message"]
    )
    assert not post(server, "/v1/load_lora_adapter", 400, lora_name="x", lora_path=str(tiny_llama))["success"]
    post(server, "/pause_generation", mode="in_place")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(generate, server, lora_path="second")
        wait_until(lambda: server.http.get("/get_load").json()[0]["num_waiting_reqs"], "the request")
        for name in ("second", "first"):
            post(server, "/v1/unload_lora_adapter", lora_name=name)
        generate(server, 404, lora_path="second")
        post(server, "/v1/unload_lora_adapter", 404, lora_name="second")
        post(server, "/continue_generation")
        assert waiting.result()["output_ids"] == expected
    post(server, "/v1/load_lora_adapter", lora_name="first", lora_path=path)


def test_a_stream_goes_on_from_its_tokens_with_the_new_weights(server, files):
    with running(server, rid="mine") as (first, events):
        post(server, "/update_weights_from_disk", model_path=str(files[0] / "new"), weight_version="step-7")
        after = next(event for event in events if event["meta_info"]["weight_version"] == "step-7")
        for _ in range(8):
            later = next(events)
        assert post(server, "/abort_request", rid="mine")["message"] == "requests aborted: 1"
        *_, last = events
    count, tokens = len(after["output_ids"]) - 1, later["output_ids"]
    assert first["output_ids"] == files[1]["base"][:1]
    assert tokens[count : count + 8] == greedy(load(files[0] / "new"), PROMPT + tokens[:count])
    assert (last["meta_info"]["finish_reason"]["type"], last["meta_info"]["weight_version"]) == (
        "abort",
        "step-7",
    )
    assert post(server, "/v1/chat/completions", **CHAT)["metadata"] == {"weight_version": "step-7"}


def test_a_pause_aborts_by_default_and_holds_new_requests(server, files):
    with running(server) as (_, events):
        assert server.http.post("/pause_generation").json()["success"]  # without a body
        *_, last = events
    assert last["meta_info"]["finish_reason"]["type"] == "abort"
    with ThreadPoolExecutor() as pool:
        kept, headers = pool.submit(generate, server), {"x-request-id": "named"}
        named = [
            pool.submit(server.http.post, path, json=CHAT, headers=headers)
            for path in ("/v1/chat/completions", "/v1/messages")
        ]
        wait_until(lambda: server.http.get("/get_load").json()[0]["num_waiting_reqs"] == 3, "the requests")
        post(server, "/abort_request", rid="named")
        assert named[0].result().json()["choices"][0]["finish_reason"] == "abort"
        assert "aborted" in named[1].result().json()["error"]["message"]
        post(server, "/continue_generation")
        assert kept.result()["output_ids"] == files[1]["base"]


def test_requests_wait_through_a_sleep_in_which_the_worker_dies(server, files):
    post(server, "/release_memory_occupation", 400, tags=["activations"])
    post(server, "/release_memory_occupation", tags=["weights", "kv_cache", "cuda_graph"])
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(generate, server)
        wait_until(lambda: server.http.get("/get_load").json()[0]["num_waiting_reqs"], "the request")
        kill_worker(server, then="Replacing the workers")
        post(server, "/resume_memory_occupation", tags=["weights"])
        post(server, "/update_weights_from_disk", model_path=str(files[0] / "new"))
        assert not waiting.done()
        assert server.http.post("/resume_memory_occupation").json()["success"]
        assert waiting.result()["output_ids"] == files[1]["new"]


def test_adapters_and_the_newest_folder_come_back_after_a_crash(server, files, tmp_path):
    post(server, "/update_weights_from_disk", model_path=str(files[0] / "new"))
    gone = shutil.copytree(files[0] / "adapter", tmp_path / "gone")
    post(server, "/v1/load_lora_adapter", lora_name="first", lora_path=str(gone), load_inplace=True)
    before = generate(server, lora_path="first")
    shutil.rmtree(gone)
    kill_worker(server)
    after = generate(server, lora_path="first")
    assert after["output_ids"] == before["output_ids"] and generate(server)["output_ids"] == files[1]["new"]
    assert after["meta_info"]["weight_version"] == before["meta_info"]["weight_version"] != "0"


@pytest.mark.slow
def test_an_adapter_comes_from_a_hub(tiny_llama, files, tmp_path):
    with running_hub(files[0] / "adapter") as hub:
        flags = "--dtype", "float32", "--num-pages", 256, "--lora-modules", f"a={MODEL}"
        with Server(tiny_llama, *flags, env=environment(hub.server_port, tmp_path)) as server:
            assert generate(server, lora_path="a")["output_ids"] == files[1]["adapter"]


class Trainer:
    """Opens its group beside a default one, through torch's own helper, as training frameworks do."""

    def __init__(self, server, ranks=1):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        place = {
            "master_address": "127.0.0.1",
            "master_port": port,
            "rank_offset": 1,
            "world_size": 1 + ranks,
        }
        self.server, timeout = server, timedelta(seconds=60)
        with ThreadPoolExecutor() as pool:
            joining = pool.submit(
                post, server, "/init_weights_update_group", **place, group_name="g", backend="gloo"
            )
            store = dist.PrefixStore("g", dist.TCPStore("127.0.0.1", port, 1 + ranks, True, timeout))
            self.group, _ = dist.distributed_c10d._new_process_group_helper(
                1 + ranks, 0, [], dist.Backend("gloo"), store, group_name="g", timeout=timeout
            )
            joining.result()

    def send(self, tensors, status=200, **changes):
        body = {
            "names": list(tensors),
            "dtypes": [str(one.dtype) for one in tensors.values()],
            "shapes": [one.shape for one in tensors.values()],
        } | changes
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(
                post, self.server, "/update_weights_from_distributed", status, **body, group_name="g"
            )
            with suppress(RuntimeError) if status != 200 else nullcontext():  # the workers may have left
                for tensor in tensors.values():
                    self.group.broadcast(tensor, 0).wait()
            return reply.result()["message"]


@contextmanager
def trainer_for(server, ranks=1):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield Trainer(server, ranks)
    finally:
        dist.destroy_process_group()


def test_weights_from_a_trainer_are_never_replaced_by_old_ones_in_silence(server, files):
    new = tensors_of(files[0] / "new")
    with trainer_for(server) as trainer:
        assert "unchanged" in trainer.send(new | {Q: new[Q][1:]}, 400)
        assert generate(server)["output_ids"] == files[1]["base"]
        trainer.send(new)
    assert generate(server)["output_ids"] == files[1]["new"]
    with running(server) as (_, events):
        kill_worker(server)
        *_, last = events
    assert "are lost" in last["error"]["message"] and "are lost" in generate(server, 503)["error"]["message"]
    assert server.http.get("/health").status_code == 503
    with trainer_for(server) as trainer:
        trainer.send({Q: new[Q]})
        generate(server, 503)
        trainer.send(new)
    assert generate(server)["output_ids"] == files[1]["new"] and server.http.get("/health").is_success


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "asleep"),
        ({"dtypes": []}, "same length"),
        ({"dtypes": ["fp32"]}, "not a dtype"),
        ({"dtypes": ["float64"]}, "fewer bytes"),
    ],
)
def test_a_refused_broadcast_never_becomes_the_next_update(server, files, changes, message):
    new = {Q: tensors_of(files[0] / "new")[Q].float()}
    with trainer_for(server) as trainer:
        if not changes:
            post(server, "/release_memory_occupation")
        assert message in trainer.send(new, 400, **changes)
        post(server, "/resume_memory_occupation")
        assert "in no group" in trainer.send(new, 400)
    assert generate(server)["output_ids"] == files[1]["base"]


def test_a_crash_after_the_newest_folder_has_changed_waits_for_another(server, files, tmp_path):
    folder = shutil.copytree(files[0] / "new", tmp_path / "latest")
    post(server, "/update_weights_from_disk", model_path=str(folder))
    shutil.rmtree(folder)
    kill_worker(server)
    assert "has changed" in generate(server, 503)["error"]["message"]
    assert server.http.get("/health").status_code == 503
    post(server, "/update_weights_from_disk", model_path=str(files[0] / "new"))
    assert generate(server)["output_ids"] == files[1]["new"]


def test_a_reply_has_the_version_of_its_last_choice_or_of_its_abort(server, files):
    def counts():
        load = server.http.get("/get_load").json()[0]
        return load["num_reqs"], load["num_waiting_reqs"]

    body = {"prompt": [[1] * 4095, PROMPT], "max_tokens": 4000, "ignore_eos": True}
    with ThreadPoolExecutor() as pool:
        both = pool.submit(post, server, "/v1/completions", **body)
        wait_until(lambda: counts() == (1, 0), "the first prompt's end")
        post(server, "/update_weights_from_disk", model_path=str(files[0] / "new"), weight_version="v1")
        generate(server)
        post(server, "/pause_generation", mode="in_place")
        unstarted = pool.submit(generate, server)
        wait_until(lambda: counts()[1], "the request")
        post(server, "/abort_request", abort_all=True)
    assert both.result()["metadata"]["weight_version"] == "v1"
    assert unstarted.result()["meta_info"]["weight_version"] == "v1" and not unstarted.result()["output_ids"]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would need two GPUs")
def test_a_trainer_reaches_two_ranks(tiny_llama, files):
    with started(tiny_llama, files[0], "--tp", 2) as server, trainer_for(server, 2) as trainer:
        trainer.send(tensors_of(files[0] / "new"))
        assert generate(server)["output_ids"] == files[1]["new"]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/update_weights_from_disk", {}, "model_path"),
        ("/update_weights_from_disk", {"model_path": "/"}, "config.json"),
        ("/update_weights_from_disk", {"model_path": "a\0"}, "model_path"),
        ("/update_weights_from_distributed", {"names": ["a"], "dtypes": [], "shapes": []}, "same length"),
        (
            "/update_weights_from_distributed",
            {"names": ["a"], "dtypes": ["x"], "shapes": [[]]},
            "in no group",
        ),
        ("/v1/load_lora_adapter", {"lora_name": "base", "lora_path": "/"}, "base model"),
        ("/pause_generation", {"mode": "later"}, "mode"),
        ("/abort_request", {}, "rid"),
    ],
)
def test_bad_bodies(shared_server, path, body, message):
    assert message in post(shared_server, path, 400, **body)["message"]
