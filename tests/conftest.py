import gc
import importlib.util
import os

import pytest
import torch

from tests.interpreter import speed_up

# Tiny models gain nothing from more threads, and on a busy machine they wait for each other.
torch.set_num_threads(1)

# PyTorch lists once which functions obey `with torch.device`. If it first did so while transformers loads
# a model, and has replaced `torch.linspace`, that function would stay on the CPU.
with torch.device("cpu"):
    torch.empty(0)

# Triton reads this when it is imported. Without a GPU, its interpreter runs the kernels.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Each `LLM.close` collects garbage, and would walk all that the tests have imported."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def shares_the_gpu():
    """PyTorch would keep a reference's gigabytes from the other pytest workers."""
    yield
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder that all tests share, and so none may change."""
    from tests.checkpoints import write_checkpoint  # transformers may import triton

    return write_checkpoint(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def exact_fp8_rounding(monkeypatch):
    """Triton's interpreter loses the carry when it rounds to FP8, and doesn't saturate as a card does."""
    from triton.runtime import interpreter

    from minisgl_kernels.gemm.quantised import FP8, saturate

    convert = interpreter._convert_float

    def exactly(numbers, source, target, rounding):
        if not target.is_fp8():
            return convert(numbers, source, target, rounding)
        return saturate(torch.tensor(numbers), FP8).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", exactly)


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    """With a GPU or without Triton, this does nothing."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
            speed_up(monkeypatch)
        yield
