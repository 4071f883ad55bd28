"""/metrics, /server_info, /flush_cache, and what routers ask for."""

import uuid

import pytest

from tests.server.calls import COMPLETIONS, ENDLESS, metrics, open_request, post, refusal
from tests.servers import wait_until


def cached_tokens(server, salt):
    reply = post(server, COMPLETIONS, prompt=[9] * 65, max_tokens=3, ignore_eos=True, cache_salt=salt)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def settled_metrics(server):
    """The scheduler's figures lag a little. Once it has reported a last request's end, they are complete."""
    with open_request(server.url, ENDLESS):
        wait_until(lambda: metrics(server)["minisgl_requests_waiting"] > 100, "the queue to show")
    wait_until(lambda: not metrics(server)["minisgl_requests_waiting"], "the queue to empty")
    return metrics(server)


def test_metrics_count_requests_tokens_and_latencies(server):
    before, salt = settled_metrics(server), uuid.uuid4().hex

    def growth(name):
        return metrics(server)[f"minisgl_{name}"] - before[f"minisgl_{name}"]

    assert [cached_tokens(server, salt) for _ in range(2)] == [0, 64]
    refusal(server.http.post(COMPLETIONS, json={"prompt": ""}))
    wait_until(lambda: growth("output_tokens_total") >= 6, "the scheduler's report")
    expected = {
        'requests_total{outcome="finished"}': 2,
        'requests_total{outcome="rejected"}': 1,
        "prompt_tokens_total": 130,
        "cached_tokens_total": 64,
        "output_tokens_total": 6,
        "time_to_first_token_seconds_count": 2,
        "time_per_output_token_seconds_count": 2,
        "request_duration_seconds_count": 2,
        "preemptions_total": 0,
        "worker_restarts_total": 0,
    }
    assert {name: growth(name) for name in expected} == expected
    assert 0 < growth("time_to_first_token_seconds_sum") < growth("request_duration_seconds_sum")


def test_gauges_follow_a_request_and_its_disconnect(server):
    def gauges():
        now = metrics(server)
        return [
            now[f"minisgl_{name}"] for name in ("requests_running", "requests_waiting", "kv_tokens_in_use")
        ]

    disconnected = 'minisgl_requests_total{outcome="disconnected"}'
    before = metrics(server)[disconnected]
    with open_request(server.url, ENDLESS):
        wait_until(lambda: all(gauges()), "the gauges to rise")
    wait_until(lambda: not any(gauges()), "the gauges to fall")
    assert metrics(server)[disconnected] == before + 1


def test_server_info_has_the_flags_the_plan_and_the_processes(custom_server):
    info = custom_server.http.get("/server_info").json()
    assert (info["config"]["served_model_name"], info["config"]["port"]) == ("acme/tiny", 0)
    assert info["served_model_name"] == "acme/tiny"
    assert (info["max_model_len"], info["kv_tokens"]) == (512, 512)
    assert sum(info["memory_plan"].values()) > 0
    assert info["config"]["dtype"] != "auto"
    assert info["config"]["num_pages"] * info["config"]["page_size"] == info["kv_tokens"]
    assert sorted((process["role"], process["pid"]) for process in info["processes"]) == sorted(
        (role, child.pid)
        for role in ("tokenizer", "detokenizer", "scheduler", "worker")
        for child in custom_server.children(role)
    )


@pytest.mark.parametrize(
    ("alias", "route"),
    [
        ("/health_generate", "/health"),
        ("/get_server_info", "/server_info"),
        ("/get_model_info", "/model_info"),
    ],
)
def test_routers_spellings_give_the_same_reply(server, alias, route):
    reply = server.http.get(alias)
    assert (reply.status_code, reply.json()) == (200, server.http.get(route).json())


def test_the_load_follows_a_request(server):
    def load():
        [entry] = server.http.get("/get_load").json()
        return entry

    def is_busy(entry):
        return entry["num_reqs"] > entry["num_waiting_reqs"] > 0 and entry["num_tokens"] > 0

    with open_request(server.url, ENDLESS):
        wait_until(lambda: is_busy(load()), "the load to rise")
    wait_until(lambda: not any(load().values()), "the load to fall")


def test_flush_cache_forgets_prefixes(server):
    salt = uuid.uuid4().hex
    assert [cached_tokens(server, salt) for _ in range(2)] == [0, 64]
    post(server, "/flush_cache")
    assert [cached_tokens(server, salt) for _ in range(2)] == [0, 64]
