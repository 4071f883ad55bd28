"""--executor ray. Ray listens on every interface, so all of it runs in network namespaces of our own."""

import contextlib
import ctypes
import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch
import zmq

from minisgl import LLM, SamplingParams, StartupError
from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.engine import launch
from minisgl.transport import Inbox, KeyPair, Network, Outbox
from tests.servers import ROOT, Server, is_running, wait_until

HEAD, NODE = "192.0.2.1", "192.0.2.2"
ADDRESS = f"{HEAD}:6379"
FLAGS = ("--device", "cpu", "--dtype", "float32", "--num-pages", 1024, "--executor", "ray")
SAMPLING = {"max_tokens": 100, "ignore_eos": True, "seed": 3, "temperature": 1.0}
CLONE_NEWNET = 0x40000000


def ip(command):
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True).stdout


def processes_in(namespace):
    found = []
    for pid in set(map(int, ip(f"netns pids {namespace}").split())) - {os.getpid()}:
        with contextlib.suppress(psutil.NoSuchProcess):
            found.append(psutil.Process(pid))
    return found


@contextlib.contextmanager
def new_namespace():
    """It has no route to anywhere, and whatever was started in it ends with it."""
    name = f"minisgl-{uuid.uuid4().hex[:8]}"
    try:
        ip(f"netns add {name}")
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(
            f"can't make a network namespace (needs root and iproute2): {getattr(error, 'stderr', error)}"
        )
    try:
        ip(f"-n {name} link set lo up")
        yield name
    finally:
        while left := processes_in(name):
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        ip(f"netns delete {name}")


@contextlib.contextmanager
def inside(namespace):
    """Moves this thread, and so the sockets and processes that it makes."""
    setns = ctypes.CDLL(None).setns
    with open("/proc/thread-self/ns/net") as ours, open(f"/run/netns/{namespace}") as theirs:
        assert setns(theirs.fileno(), CLONE_NEWNET) == 0
        try:
            yield
        finally:
            assert setns(ours.fileno(), CLONE_NEWNET) == 0


class Cluster(NamedTuple):
    head: str
    node: str
    only_on_head: Path


@contextlib.contextmanager
def two_nodes(folder):
    """With a CPU each, so that two ranks must spread."""
    (only_on_head := folder / "only-on-head").mkdir()
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray looks for a cloud's metadata service
    env = os.environ | {
        "PYTHONPATH": f"{ROOT}:{ROOT / 'kernels'}",
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    start = f"{sys.executable} -m ray.scripts.scripts start --num-cpus 1 --num-gpus 0"
    start += " --object-store-memory 80000000 --node-ip-address"
    with new_namespace() as head, new_namespace() as node, tempfile.TemporaryDirectory(dir="/tmp") as temp:
        ip(f"link add wire netns {head} type veth peer name wire netns {node}")
        for name, host in ((head, HEAD), (node, NODE)):
            ip(f"-n {name} address add {host}/24 dev wire")
            ip(f"-n {name} link set wire up")
        for name, command in (
            (
                head,
                f"{start} {HEAD} --head --include-dashboard false --no-monitor --temp-dir {temp}",
            ),
            # `ip netns exec` keeps mounts private, so this node has files of its own.
            (
                node,
                f"mount -t tmpfs none {only_on_head} && mount -t tmpfs none {temp} && "
                f"{start} {NODE} --address {ADDRESS}",
            ),
        ):
            subprocess.run(["ip", "netns", "exec", name, "sh", "-c", command], env=env, check=True)
        yield Cluster(head, node, only_on_head)


def rank_on(host, server):
    return psutil.Process(int(re.findall(rf"is process (\d+) on {host}\n", server.log)[-1]))


def listening(process):
    return [each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN]


def check_refusals(cluster, model, monkeypatch):
    hidden = shutil.copytree(model, cluster.only_on_head / "model")
    draft = {"speculative_algorithm": "draft", "speculative_draft_model_path": hidden}
    for address, flags, message in [
        (ADDRESS, {"tp": 2, "device": "cuda"}, "needs a GPU for each rank, and the Ray cluster has 0"),
        (ADDRESS, {"tp": 2, "model_path": hidden}, f"^--model-path: the node {NODE} lacks {hidden}"),
        (ADDRESS, {"tp": 2, **draft}, f"--speculative-draft-model-path: the node {NODE} lacks {hidden}"),
        (f"{NODE}:6379", {}, "can't join the Ray cluster .* Connection refused"),
    ]:
        monkeypatch.setenv("RAY_ADDRESS", address)
        with pytest.raises(StartupError, match=message):
            LLM(executor="ray", **{"model_path": model} | flags)


@pytest.mark.slow
def test_two_nodes_refuse_clearly_equal_one_rank_and_outlive_the_remote_one(
    tiny_llama, tmp_path, monkeypatch
):
    """One test, so that the cluster starts once however the tests are spread over processes."""
    monkeypatch.setenv("RAY_AUTH_TOKEN", uuid.uuid4().hex)
    with two_nodes(tmp_path) as cluster, inside(cluster.head):
        check_refusals(cluster, tiny_llama, monkeypatch)
        with LLM(tiny_llama, device="cpu", dtype="float32", num_pages=1024) as llm:
            expected = llm.generate("Hello", SamplingParams(**SAMPLING))[0]["text"]

        # Like the `minisgl` script, the server imports nothing from where it is started. Nor may the ranks.
        (tmp_path / "safetensors.py").write_text("raise ImportError('from the working directory')")
        env = {"RAY_ADDRESS": ADDRESS, "PYTHONSAFEPATH": "1"}
        with Server(tiny_llama, *FLAGS, "--tp", 2, env=env, cwd=tmp_path) as server:
            near, far = rank_on(HEAD, server), rank_on(NODE, server)
            assert far in processes_in(cluster.node)
            for process in (near, *server.children("ray")):  # one socket of each is Ray's own
                assert 0 < listening(process).count(HEAD) >= len(listening(process)) - 1
            body, pieces = {"prompt": "Hello", "stream": True} | SAMPLING, []
            with server.http.stream("POST", "/v1/completions", json=body) as reply:
                for line in reply.iter_lines():
                    if line.startswith("data: {"):
                        pieces.append(json.loads(line[6:])["choices"][0]["text"])
                        if len(pieces) == 3:
                            near.suspend()  # it can't end by itself, and must go all the same
                            far.kill()
            assert "".join(pieces) == expected
            assert "The workers are back" in server.log  # so the stream did not end before the kill
            assert re.search(r"Replacing the workers, because the worker of rank \d died", server.log)
            assert "Memory:" in server.log  # a worker's line
            wait_until(lambda: not is_running(near), "the frozen rank to end")
            ranks = rank_on(HEAD, server), rank_on(NODE, server)
        wait_until(lambda: not any(map(is_running, ranks)), "the ranks to end with the server")


@pytest.mark.slow
def test_a_cluster_of_our_own_stays_on_loopback_and_ends_with_a_killed_server(tiny_llama):
    with new_namespace() as name, inside(name), Server(tiny_llama, *FLAGS, env={"RAY_ADDRESS": ""}) as server:
        reply = server.http.post("/v1/completions", json={"prompt": "Hello"} | SAMPLING | {"max_tokens": 4})
        assert reply.json()["usage"]["completion_tokens"] == 4
        addresses = {each.laddr.ip for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN}
        assert all(ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback for each in addresses), (
            addresses
        )
        rank_on("127.0.0.1", server).suspend()
        server.process.kill()
        wait_until(lambda: not processes_in(name), "the cluster to end")


@pytest.mark.parametrize("flag", ["--model-path", "--speculative-draft-model-path"])
def test_a_node_may_have_a_later_copy_of_the_weights_but_no_others(tiny_llama, tmp_path, monkeypatch, flag):
    monkeypatch.setenv("RAY_ADDRESS", ADDRESS)  # or the import would change our environment
    from minisgl.cluster.actor import on_this_node

    model, draft = (shutil.copytree(tiny_llama, tmp_path / name) for name in ("model", "draft"))
    config = Config(str(model), speculative_algorithm="draft", speculative_draft_model_path=str(draft))
    checkpoint = open_checkpoint(config)
    file = (model if flag == "--model-path" else draft) / "model.safetensors"
    file.write_bytes(content := file.read_bytes())
    copy = on_this_node(checkpoint, "--model-path", NODE)
    assert WeightFiles(copy).headers == WeightFiles(copy.draft).headers
    file.write_bytes(content[:-50_000] + bytes(50_000))
    with pytest.raises(StartupError, match=f"^{flag}: {file} on the node {NODE} is not the file"):
        on_this_node(checkpoint, "--model-path", NODE)


def test_a_rank_sees_the_gpus_of_its_node_and_takes_its_own(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ADDRESS)  # or the import would change our environment
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    from minisgl.cluster.actor import RankLocation, take_gpu

    taken = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda index: taken.append((os.environ["CUDA_VISIBLE_DEVICES"], index))
    )
    locations = [
        RankLocation(host, 1, gpu, "", 0)
        for host, gpu in [(HEAD, "5"), (NODE, "2"), (HEAD, "2"), (NODE, "7")]
    ]
    for location in locations:
        take_gpu(location, locations)
    assert taken == [("5,2", 0), ("2,7", 0), ("5,2", 1), ("2,7", 1)]


def test_the_api_key_is_not_handed_to_ray(monkeypatch):
    monkeypatch.setattr(launch, "Child", lambda module, args: args)
    args = launch.launch_on_ray(Config("any", executor="ray", api_key="secret"), None, "folder")
    assert args.config == Config("any", executor="ray")


def test_the_public_key_alone_lets_nobody_in():
    keys = KeyPair.make()
    with contextlib.closing(Network("127.0.0.1", keys)) as network, zmq.Context() as context:
        network.addresses["inbox"] = address = network.listen("inbox")
        inbox = Inbox(network, "inbox", str)
        with context.socket(zmq.PUSH) as stranger:
            stranger.linger = 0
            stranger.curve_publickey, stranger.curve_secretkey = KeyPair.make()
            stranger.curve_serverkey = keys.public
            with stranger.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
                stranger.connect(address)
                stranger.send(b"\xa1x")
                assert refusals.poll(20_000)
        (friend := Outbox(network, "inbox")).send("friend")
        assert inbox.receive() == "friend" and not inbox.poll()
        friend.close()


def test_refusals_that_need_no_cluster(tiny_llama, monkeypatch):
    with pytest.raises(StartupError, match="--gpu-ids doesn't go with --executor ray"):
        LLM(tiny_llama, executor="ray", gpu_ids=[0])
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(StartupError, match="needs Ray: run pip install"):
        LLM(tiny_llama, executor="ray")
