"""What a start does about the driver and the versions of torch and Triton."""

import os
import subprocess
import sys

import pytest
import torch

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.distributed.group import Group
from minisgl.worker import runtime

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12080).\nPlease update your GPU driver"


@pytest.fixture
def start(tiny_llama, monkeypatch):
    """Chooses a device where CUDA fails with this error. Without an error, torch is a CPU build."""

    def choose(error, **flags):
        def init():
            raise RuntimeError(error)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.version, "cuda", error and "13.0")
        config = Config(str(tiny_llama), **flags)
        return runtime.choose_runtime(config, open_checkpoint(config).spec, Group()).device.type

    return choose


def test_a_driver_that_is_too_old_is_named_in_a_warning(start, caplog):
    assert start(TOO_OLD) == "cpu"
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert all(
        words in record.message for words in ("ON THE CPU", "CUDA 13.0", "too old (found version 12080)")
    )


@pytest.mark.parametrize("flags", [{"device": "cuda"}, {"gpu_ids": "0"}])
def test_a_driver_that_is_too_old_is_named_when_a_gpu_was_asked_for(start, flags):
    with pytest.raises(StartupError, match=r"CUDA 13\.0: The NVIDIA driver on your system is too old"):
        start(TOO_OLD, **flags)


@pytest.mark.parametrize("has_driver", [True, False])
def test_a_cpu_build_of_torch_is_named_only_beside_a_driver(start, caplog, monkeypatch, tmp_path, has_driver):
    monkeypatch.setattr(runtime, "_DRIVER_FILE", tmp_path if has_driver else tmp_path / "none")
    assert start(None) == "cpu"
    assert ("install a CUDA build" in caplog.text) == has_driver


@pytest.mark.parametrize(
    ("error", "flags"),
    [
        ("Found no NVIDIA driver on your system.", {}),
        ("No CUDA GPUs are available", {}),
        (TOO_OLD, {"device": "cpu"}),
    ],
)
def test_a_cpu_that_is_expected_gets_no_warning(start, caplog, error, flags):
    assert start(error, **flags) == "cpu"
    assert not caplog.records


def test_triton_fuses_multiply_and_add_without_a_warning():
    pytest.importorskip("triton")
    program = (
        "import minisgl_kernels\n"
        "from triton.backends.compiler import GPUTarget\n"
        "from triton.backends.nvidia.compiler import CUDABackend\n"
        "print(CUDABackend(GPUTarget('cuda', 90, 32)).parse_options({}).enable_fp_fusion)"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True\n", "")
