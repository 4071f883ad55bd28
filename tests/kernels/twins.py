"""What the kernels' tests share."""

import itertools

import torch

from minisgl_kernels.attention.rows import PagedRows
from minisgl_kernels.selection import triton_twin

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


def twins(kernel):
    """The PyTorch and the Triton version."""
    return kernel, triton_twin(kernel)


def assert_close(actual, expected):
    """Each row's error is small beside that row's size. NaN never passes."""
    assert actual.shape == expected.shape
    error = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-6)
    assert error.max() <= TOLERANCE[actual.dtype]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def scattered_rows(counts, lengths, page_size):
    """Rows in shuffled slots and shuffled pages, and the number of pages."""
    width = -(-max(lengths) // page_size)
    num_slots = len(counts) + 2
    table = torch.randperm(num_slots * width).int().view(num_slots, width)
    slots = torch.randperm(num_slots).int()[: len(counts)]
    return PagedRows(table, slots, ints(lengths), ints([0, *itertools.accumulate(counts)])), table.numel()
