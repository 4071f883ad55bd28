"""A CPU replays small decode steps. Whole models are held to transformers in tests/models."""

import weakref

import torch

from minisgl import LLM, SamplingParams
from minisgl.worker.forward_pass import ForwardPass
from minisgl.worker.recorded_steps import Recording


def test_a_replay_follows_its_inputs_through_views_copies_and_writes():
    inputs, out, runs = torch.ones(2, 4), torch.zeros(2, 2), []

    def function():
        runs.append(1)
        left, right = (inputs + torch.zeros(4)).mul_(2).T.reshape(2, 4).chunk(2, dim=1)
        scratch = torch.empty_like(out)
        scratch[:] = left.max(1, keepdim=True).values
        scratch += right
        torch.mul(scratch, 3, out=out)

    recording = Recording(function)
    for seed in range(3):
        inputs.copy_(torch.randn(2, 4, generator=torch.Generator().manual_seed(seed)))
        recording()
        replayed = out.clone()
        function()
        assert replayed.equal(out)
    assert len(runs) == 1 + 3


def test_a_function_that_branches_on_values_is_run_every_time():
    number = torch.ones(1)
    recording = Recording(lambda: number.add_(1) if number < 3 else number.mul_(10))
    for _ in range(4):
        recording()
    assert number == 300


def test_large_temporaries_are_not_kept():
    weight, out, widened = torch.ones(2**22, dtype=torch.int8), torch.zeros(()), []

    def function():
        for _ in range(5):
            widened.append(weakref.ref(floats := weight.float()))
            out.add_(floats[0])

    recording = Recording(function)
    recording()
    recording()
    assert out == 10 and not any(one() is not None for one in widened)


def test_python_runs_a_decode_step_once_for_each_size(tiny_llama, monkeypatch):
    sizes, forward = [], ForwardPass.forward
    with LLM(tiny_llama, "float32", device="cpu", num_pages=256) as llm:
        monkeypatch.setattr(
            ForwardPass, "forward", lambda self, step: sizes.append(step.size) or forward(self, step)
        )
        llm.generate([[1], [2], [3]], [SamplingParams(max_tokens=n, ignore_eos=True) for n in (9, 19, 19)])
    assert [size.decodes for size in sizes if not size.prefills] == [3, 2]
