"""How a hybrid model's memory is divided between recurrent states and KV."""

import dataclasses
import re

import pytest

from benchmarks.shapes import SHAPES, hf_config
from minisgl import StartupError
from minisgl.checkpoint.checkpoint import read_spec
from minisgl.config import Config
from minisgl.engine.worker_group import with_pools_of
from minisgl.worker.memory.dry_run import plan_without_loading
from tests.checkpoints import edit_json


@pytest.fixture
def config(tmp_path):
    edit_json(tmp_path / "config.json", **hf_config(SHAPES["qwen3.5-27b"]))
    return Config(str(tmp_path), dry_run=True, gpu_memory_gib=80)


def capacity(config, **flags):
    config = dataclasses.replace(config, **flags)
    return plan_without_loading(config, read_spec(config)).capacity


@pytest.mark.parametrize("free_now", [79, 80])
def test_replaced_workers_get_the_blocks_that_the_scheduler_hands_out(config, free_now):
    first = capacity(config)
    assert capacity(with_pools_of(first, config), gpu_memory_gib=free_now) == first


def test_asking_for_more_running_requests_never_gives_fewer(config, caplog):
    usual, most = capacity(config), capacity(config, max_running_requests=16384)
    assert 32 < usual.num_slots == most.num_slots < usual.num_states == most.num_states
    assert f"--max-running-requests is lowered from 16384 to {most.num_slots}" in caplog.text


def test_fewer_states_make_room_for_the_whole_context(config, caplog):
    assert capacity(config, max_seq_len_override=262144).max_seq_len < 262144
    assert re.search(r"capped from 262144 .* --num-states below \d+ leaves it more", caplog.text)
    few = capacity(config, max_seq_len_override=262144, num_states=8)
    assert (few.max_seq_len, few.num_states, few.num_slots) == (262144, 8, 7)
    caplog.clear()
    assert capacity(config, num_pages=1024, num_states=64, max_running_requests=8).max_seq_len == 1024
    assert "capped" in caplog.text and "--num-states" not in caplog.text  # it would not help


def test_the_advised_pages_leave_room_for_states(config, caplog):
    with pytest.raises(StartupError, match=r"--num-pages \d+ would fit") as refusal:
        capacity(config, num_pages=10**6)
    assert "lowered" not in caplog.text
    advised = int(re.search(r"--num-pages (\d+)", str(refusal.value))[1])
    assert capacity(config, num_pages=advised).num_slots >= capacity(config).num_slots - 1


def test_too_many_states_are_refused_by_their_flag(config):
    with pytest.raises(StartupError, match=r"not enough memory: .* lower --num-states"):
        capacity(config, num_states=1000)
