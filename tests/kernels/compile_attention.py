"""Compiles the attention kernels, with the largest heads, sinks and images, for a GPU that need not be here.

`python -m tests.kernels.compile_attention CAPABILITY` prints a line of JSON with a summary of each kernel.
"""

import itertools
import json
import sys

import torch

from minisgl_kernels.attention.decode import Schedule, SharedPrefixes
from minisgl_kernels.attention.rows import PagedRows
from minisgl_kernels.gemm.quantised import FP8
from minisgl_kernels.selection import choose_kernels
from tests.kernels.compile_for_card import compile_only, summary

# Heads, KV heads, head size, window, and whether there are sinks.
SHAPES = [(8, 2, 512, None, False), (32, 2, 512, None, False), (64, 8, 64, 128, True)]


def ints(*sizes):
    return [torch.empty(size, dtype=torch.int32) for size in sizes]


def call_attention(heads, kv_heads, dim, window, has_sinks, cache_dtype):
    kernels, cache = choose_kernels(triton=True), torch.empty(64, 16, kv_heads, dim, dtype=cache_dtype)
    options = {"sinks": torch.empty(heads)} if has_sinks else {}
    for count in (1, 4096):
        queries, rows = (
            torch.empty(count, heads, dim),
            PagedRows(*ints((count, 256), count, count, count + 1)),
        )
        given, schedule = (
            (queries, cache, cache, queries, rows, window),
            Schedule(*ints(count, count + 1, 32)),
        )
        kernels.prefill_attention(*given, **options)
        for shared in (None, SharedPrefixes(*ints(count, count, 9))):
            kernels.decode_attention(*given, schedule, shared, **options)
    choose_kernels(triton=True, invariant=True).prefill_attention(*given, **options)


def call_bidirectional(dim, window, cache_dtype):
    queries, cache = torch.empty(512, 8, dim), torch.empty(64, 16, 4, dim, dtype=cache_dtype)
    given = queries, cache, cache, queries, PagedRows(*ints((1, 256), 1, 1, 2)), window
    for invariant in (False, True):
        choose_kernels(triton=True, invariant=invariant).prefill_attention(*given, lookahead=ints(512)[0])


def main(capability):
    compiled = compile_only(capability)
    torch.set_default_device("meta")
    torch.set_default_dtype(torch.bfloat16)
    cache_dtypes = (torch.bfloat16, FP8) if capability >= 89 else (torch.bfloat16,)
    for shape, cache_dtype in itertools.product(SHAPES, cache_dtypes):
        call_attention(*shape, cache_dtype)
    for dim, window, cache_dtype in itertools.product((128, 256), (None, 1024), cache_dtypes):
        call_bidirectional(dim, window, cache_dtype)
    print(json.dumps([summary(kernel) for kernel in compiled.values()]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
