"""Compiles the quantised GEMMs' and the experts' kernels for a GPU that need not be here.

`python -m tests.kernels.compile_for_card CAPABILITY` prints a line of JSON with a summary of each kernel.
The kernels are called as layers call them, on tensors without memory, so they get that card's own tilings.
"""

import json
import re
import sys
import zlib
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from minisgl_kernels import card
from minisgl_kernels.elementwise.activation import SILU
from minisgl_kernels.elementwise.norm import Norm
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.four_bit import linear as four_bit
from minisgl_kernels.gemm.quantised import FP8, Quantised
from minisgl_kernels.selection import choose_kernels

# A program's shared memory. An A100 has more, but the other Ampere cards run the same code in this much.
SHARED_BYTES = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}
MULTIPROCESSORS = 132
HIDDEN, MLP, EXPERTS, EXPERT_MLP = 2048, 6144, 32, 768


def compile_only(capability):
    """Make every launch compile its kernel and stop. Returns the dict that collects them."""
    described = card.describe(MULTIPROCESSORS, capability, SHARED_BYTES[capability])
    compiled, run = {}, triton.JITFunction.run
    card.card_of = lambda device: described  # before any Triton twin imports it
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)

    def warm_up(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = warm_up
    return compiled


def fp8(n, k, group_n, group_k):
    scales = torch.empty(n // group_n, k // group_k, dtype=torch.float32)
    return Quantised(torch.empty(n, k, dtype=FP8), scales, group_n, group_k)


def quantised_matrices(n, k):
    yield fp8(n, k, 128, 128)
    yield fp8(n, k, 1, k)
    yield four_bit.allocate(four_bit.Kind.INT4, n, k, 128, has_zeros=True)
    yield four_bit.allocate(four_bit.Kind.NVFP4, n, k, 16)
    yield four_bit.allocate(four_bit.Kind.MXFP4, n, k, 32)


def call_dense(kernels, row_counts):
    norm = Norm(torch.empty(HIDDEN), 1e-6)
    for up, down in zip(quantised_matrices(2 * MLP, HIDDEN), quantised_matrices(HIDDEN, MLP), strict=True):
        gemm = kernels.fp8_linear if isinstance(up, Quantised) else kernels.four_bit_linear
        for rows in row_counts:
            hidden, logits = torch.empty(rows, HIDDEN), torch.empty(rows, 2 * MLP, dtype=torch.float32)
            gemm(
                gemm(hidden, up, None, Epilogue(norm, SILU)),
                down,
                None,
                Epilogue(out=hidden, accumulate=True),
            )
        gemm(hidden, up, None, Epilogue(norm, out=logits))


def stacks(n, k):
    yield torch.empty(EXPERTS, n, k)
    for matrix in quantised_matrices(EXPERTS * n, k):
        yield matrix.unflatten(0, (EXPERTS, -1)) if isinstance(matrix, Quantised) else matrix.stack(EXPERTS)


def call_experts(kernels, row_counts):
    norm = Norm(torch.empty(HIDDEN), 1e-6)
    for gate_up, down in zip(stacks(2 * EXPERT_MLP, HIDDEN), stacks(HIDDEN, EXPERT_MLP), strict=True):
        for rows in row_counts:
            choices, weights = (torch.empty(rows, 8, dtype=dtype) for dtype in (torch.int32, torch.float32))
            hidden = torch.empty(rows, HIDDEN)
            kernels.run_experts(hidden, gate_up, down, choices, weights, hidden, norm)


def summary(kernel):
    ptx, machine_code = kernel.asm["ptx"], kernel.asm["sass"].split("\n", 1)[1]
    # A wgmma whose first operand is in registers must not be left running into the loop's next turn.
    racy = re.search(r"wgmma\.mma_async[^;]*\}, \{", ptx) and re.search(r"wgmma\.wait_group\S* [1-9]", ptx)
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "spills": len(re.findall(r"\bSTL\b", machine_code)),
        "racy": bool(racy),
        "hash": f"{zlib.crc32(machine_code.encode()):08x}",
    }


def main(capability):
    compiled = compile_only(capability)
    torch.set_default_device("meta")
    torch.set_default_dtype(torch.bfloat16)
    for invariant, row_counts in ((False, (1, 16, 32, 64, 128, 256, 4096)), (True, (1, 4096))):
        kernels = choose_kernels(triton=True, fused_moe=True, invariant=invariant)
        call_dense(kernels, row_counts)
        call_experts(kernels, row_counts)
    print(json.dumps([summary(kernel) for kernel in compiled.values()]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
