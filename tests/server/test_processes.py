"""The server's processes start together and end together."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from tests.server.calls import COMPLETIONS, ENDLESS, data_of, frozen, refusal
from tests.servers import PATIENCE, ROOT, Server, is_running, wait_until

FLAGS = ("--num-pages", 512, "--graph", 0, "--max-running-requests", 1)


def children_while_loading(server):
    wait_until(lambda: server.children("worker"), "the last child to start")
    assert "Ready" not in server.log
    return server.children()


def socket_folder(server):
    [scheduler] = server.children("scheduler")
    paths = {os.path.dirname(socket.laddr) for socket in scheduler.net_connections("unix") if socket.laddr}
    return min(paths)  # the workers' is inside it


def errors_of_open_requests(server, blow):
    """Calls `blow` while a whole and a streamed request are open. Returns the error that each then gets."""
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(server.http.post, COMPLETIONS, json=ENDLESS)
        wait_until(lambda: psutil.Process(server.process.pid).net_connections()[1:], "the first request")
        with server.http.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}) as streamed:
            blow()
            last_event = data_of(streamed.read().decode())[-1]
        return refusal(whole.result(), 503)["message"], last_event


def assert_all_gone(server, children, status):
    assert server.process.wait(PATIENCE) == status
    assert not any(map(is_running, children))
    assert "Traceback" not in server.log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_signal_stops_everything_while_loading(tiny_llama, number):
    with Server(tiny_llama, *FLAGS, wait=False) as server:
        children = children_while_loading(server)
        os.killpg(server.process.pid, number)
        assert_all_gone(server, children, 0)


@pytest.mark.parametrize(
    ("numbers", "drain_timeout"),
    [
        ([signal.SIGINT], 3600),
        ([signal.SIGTERM], 0.2),
        pytest.param([signal.SIGTERM] * 2, 3600, marks=pytest.mark.slow),
    ],
    ids=["Ctrl-C", "SIGTERM and its time", "SIGTERM twice"],
)
def test_a_signal_stops_everything_while_serving(tiny_llama, numbers, drain_timeout):
    def send_signals():
        for number in numbers:
            os.killpg(server.process.pid, number)
            if number == signal.SIGTERM:
                server.wait_for_log("Stopping")  # or two could count as one

    with Server(tiny_llama, *FLAGS, "--drain-timeout", drain_timeout) as server:
        children, folder = server.children(), socket_folder(server)
        for error in errors_of_open_requests(server, send_signals):
            assert "shutting down" in error
        assert_all_gone(server, children, 0)
        assert not os.path.exists(folder)


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGHUP, marks=pytest.mark.slow)], ids=["SIGTERM", "SIGHUP"]
)
def test_sigterm_refuses_new_requests_and_lets_open_ones_finish(tiny_llama, number):
    body = {"prompt": "Hi", "max_tokens": 20, "logit_bias": {ord("a"): 100}, "stream": True}
    with Server(tiny_llama, *FLAGS, "--drain-timeout", 3600) as server, ExitStack() as open_stream:
        children = server.children()
        with frozen(server.children("worker")):
            response = open_stream.enter_context(server.http.stream("POST", COMPLETIONS, json=body))
            server.process.send_signal(number)
            server.wait_for_log("Stopping")
            assert "stopping" in refusal(server.http.get("/health"), 503)["message"]
            assert "shutting down" in refusal(server.http.post(COMPLETIONS, json=body), 503)["message"]
        chunks = map(json.loads, data_of(response.read().decode()))
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "a" * 20
        assert_all_gone(server, children, 0)


@pytest.mark.parametrize(
    "role", ["worker", "scheduler", "detokenizer", pytest.param("tokenizer", marks=pytest.mark.slow)]
)
def test_a_childs_death_fails_the_open_requests_and_the_server(tiny_llama, role):
    with Server(
        tiny_llama, *FLAGS, "--num-tokenizer", int(role == "tokenizer"), "--max-restarts", 0
    ) as server:
        children, [victim] = server.children(), server.children(role)
        for error in errors_of_open_requests(server, victim.kill):
            assert f"the {role} process died" in error
        assert_all_gone(server, children, 1)
        assert server.log.splitlines()[-1].startswith(f"minisgl: error: the {role} process died: signal 9")


@pytest.mark.parametrize("serving", [False, True], ids=["loading", "serving"])
def test_no_child_outlives_a_killed_server(tiny_llama, serving):
    with Server(tiny_llama, *FLAGS, wait=serving) as server:
        children = server.children() if serving else children_while_loading(server)
        folder, fork_servers = socket_folder(server), server.children("grammar-trial")
        server.process.kill()
        wait_until(lambda: not any(map(is_running, children)), "the children to end")
        assert not os.path.exists(folder)
        assert len(set(children) - set(fork_servers)) == 3
        assert "Traceback" not in server.log


def test_while_loading_health_fails_and_requests_wait(tiny_llama):
    with Server(tiny_llama, *FLAGS, wait=False) as server, ThreadPoolExecutor() as pool:
        children_while_loading(server)
        [listener] = psutil.Process(server.process.pid).net_connections()
        url = f"http://127.0.0.1:{listener.laddr.port}"
        with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http:
            with frozen(server.children("worker")):
                early = pool.submit(http.post, COMPLETIONS, json={"prompt": "Hi", "max_tokens": 1})
                assert "loading" in refusal(http.get("/health"), 503)["message"]
            assert early.result().json()["usage"]["completion_tokens"] == 1
            assert http.get("/health").status_code == 200


@pytest.mark.skipif(sys.platform != "linux", reason="reads the processes' memory maps")
def test_only_the_running_worker_has_torch(server):
    def has_torch(process):
        return any("libtorch" in mapped.path for mapped in process.memory_maps())

    processes = [
        psutil.Process(server.process.pid),
        *server.children("scheduler"),
        *server.children("detokenizer"),
        *server.children("worker"),
    ]
    assert [has_torch(process) for process in processes] == [False, False, False, True]


def test_the_frontend_and_the_scheduler_import_no_torch_or_transformers():
    code = "import sys, minisgl.shell, minisgl.server.serve, minisgl.engine.process; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert {"torch", "transformers", "zmq"}.intersection(modules) == {"zmq"}
