"""Kernels compile for the cards that have never run them, within their shared memory."""

import json
import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("capability", [80, 89, 90, 120])
@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("compile_for_card", {"_one_fp8_row", "_widened_rows", "_grouped_gemm"}),
        ("compile_attention", {"_prefill", "_attend_to_split", "_attend_to_prefix", "_merge_partials"}),
    ],
    ids=["quantised GEMMs and experts", "attention"],
)
def test_kernels_fit_the_card(module, names, capability):
    from tests.kernels.compile_for_card import SHARED_BYTES

    # In a process of its own, since Triton chooses its interpreter as it is imported.
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", f"tests.kernels.{module}", str(capability)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = json.loads(done.stdout)
    assert names <= {kernel["name"] for kernel in kernels}
    assert [
        kernel for kernel in kernels if kernel["shared"] > SHARED_BYTES[capability] or kernel["racy"]
    ] == []
