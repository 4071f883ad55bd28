"""/metrics, /server_info, /flush_cache, and what routers ask for."""

import asyncio
import tomllib
import uuid
from types import SimpleNamespace

import pytest

from minisgl.core.messages import Failed, Started
from minisgl.server.updates_api import ROUTES as UPDATE_ROUTES
from tests.server.calls import COMPLETIONS, ENDLESS, metrics, open_request, post, refusal
from tests.server.engine_client.test_engine_seam import run, status, text
from tests.servers import ROOT, wait_until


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
        "queue_time_seconds_count": 2,
        "token_gap_seconds_count": 4,
        "prompt_length_tokens_sum": 130,
        'prompt_length_tokens_bucket{le="64.0"}': 0,
        'prompt_length_tokens_bucket{le="128.0"}': 2,
        "output_length_tokens_sum": 6,
        'sequences_total{finish_reason="length"}': 2,
        'sequences_total{finish_reason="abort"}': 0,
        "preemptions_total": 0,
        "worker_restarts_total": 0,
    }
    assert {name: growth(name) for name in expected} == expected
    times = ("queue_time", "time_to_first_token", "request_duration")
    queue, first_token, duration = (growth(f"{name}_seconds_sum") for name in times)
    assert 0 < queue < first_token < duration


def test_times_and_lengths_follow_each_choice(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    for module in ("client", "generation", "metrics"):
        monkeypatch.setattr(f"minisgl.server.engine_client.{module}.time", clock)

    async def scenario(engine):
        async def at(now, message):
            clock.now, engine.client.status = now, None
            engine.frontend.send(message)
            engine.frontend.send(status())
            while not engine.client.status:  # it comes behind the message
                await asyncio.sleep(0.001)

        response = engine.post(n=3)
        a, b, c = await engine.admit(5)
        await at(103, Started([a, b]))
        await at(104, [text(a), text(b)])
        await at(104.5, [text(a), text(a), text(b)])  # speculation gave one of them two
        await at(105, [text(a, "stop")])  # and the other was preempted
        await at(106, Started([b, c]))
        await at(112.5, [text(b, "length"), text(c), Failed(c, "it crashes the workers")])
        await response
        expected = {
            "queue_time_seconds_sum": 3,
            "token_gap_seconds_sum": 9.5,
            "token_gap_seconds_count": 5,
            "prompt_length_tokens_sum": 5,
            "output_length_tokens_sum": 7,
            "output_length_tokens_count": 2,
        }
        value = engine.client.metrics.registry.get_sample_value
        assert {name: value(f"minisgl_{name}") for name in expected} == expected
        bounds = ("0.001", "0.25", "0.5", "5.0", "10.0", "+Inf")
        assert [value("minisgl_token_gap_seconds_bucket", {"le": le}) for le in bounds] == [1, 1, 4, 4, 5, 5]
        for reason in ("stop", "length", "abort"):
            assert value("minisgl_sequences_total", {"finish_reason": reason}) == 1

    run(scenario)


def test_the_models_name_and_the_version_are_told(custom_server):
    assert metrics(custom_server)['minisgl_model_info{model_name="acme/tiny"}'] == 1
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert custom_server.http.get("/version").json() == {"version": project["version"]}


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


@pytest.mark.parametrize("method", ["POST", "GET"])
def test_flush_cache_forgets_prefixes(server, method):
    salt = uuid.uuid4().hex
    assert [cached_tokens(server, salt) for _ in range(2)] == [0, 64]
    assert server.http.request(method, "/flush_cache").json() == {"status": "ok"}
    assert [cached_tokens(server, salt) for _ in range(2)] == [0, 64]


@pytest.mark.parametrize("path", UPDATE_ROUTES)
def test_routes_that_change_the_model_are_closed_by_default(server, path):
    reply = server.http.post(path, json={})
    assert reply.status_code == 403 and "--allow-runtime-updates" in reply.json()["message"]
