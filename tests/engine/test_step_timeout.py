"""--step-timeout blames the workers only for their own time."""

import itertools
from unittest.mock import Mock

import pytest

from minisgl.config import Config
from minisgl.core import EngineError, SamplingParams
from minisgl.core.messages import Request
from minisgl.core.plan import Capacity
from minisgl.engine import process
from minisgl.engine.engine import Engine
from tests.fake_device import FakeDevice


def test_a_late_step_is_stuck_only_if_its_result_has_not_come(monkeypatch):
    monkeypatch.setattr(process, "time", Mock(monotonic=itertools.count(0, 1000).__next__))
    config, device = Config("any"), FakeDevice(Capacity(16, 4, 2, 64, 8, 8))
    engine = Engine(config, device)
    engine.accept([Request(0, [1, 2], SamplingParams(max_tokens=8), 0, frozenset())])
    server = Mock(config=config, workers=device, engine=engine, changes=[])
    process.SchedulerProcess._turn(server, engine)
    assert engine.num_steps_done == 1
    device.is_slow = True
    with pytest.raises(EngineError, match="--step-timeout"):
        process.SchedulerProcess._turn(server, engine)
