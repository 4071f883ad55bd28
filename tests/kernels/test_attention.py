import pytest
import torch

from minisgl_kernels.attention import decode_attention, prefill_attention
from minisgl_kernels.rows import cells_of
from tests.kernels.twins import assert_close, scattered_rows, twins

shapes = pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "page_size", "window"),
    [(4, 2, 128, 16, None), (3, 1, 64, 1, None), (5, 1, 80, 3, 37), (2, 2, 8, 4, 1)],
)


def check(kernel, dtype, counts, lengths, heads, kv_heads, dim, page_size, window, first_row=0):
    rows, num_pages = scattered_rows(counts, lengths, page_size)
    # Cells that belong to no row hold NaN, so a read of one shows even if its weight is zero.
    caches = torch.full((2, num_pages * page_size, kv_heads, dim), torch.nan, dtype=dtype)
    for slot, length in zip(rows.slots, lengths, strict=True):
        cells = cells_of(rows.page_table, slot, torch.arange(length), page_size)
        caches[:, cells] = torch.randn(2, length, kv_heads, dim, dtype=dtype)
    keys, values = caches.view(2, num_pages, page_size, kv_heads, dim)
    queries = 2 * torch.randn(sum(counts), heads, dim, dtype=dtype)
    rows = type(rows)(rows.page_table, *(column[first_row:] for column in rows[1:]))

    reference, triton = twins(kernel)
    expected, actual = torch.full_like(queries, 7).float(), torch.full_like(queries, 7)
    reference(queries.float(), keys.float(), values.float(), expected, rows, window)
    triton(queries, keys, values, actual, rows, window)
    assert_close(actual, expected)


@shapes
def test_prefill_with_cached_prefixes_and_uneven_rows(dtype, heads, kv_heads, dim, page_size, window):
    counts, lengths = [70, 1, 33, 64, 2], [70, 130, 200, 64, 2]
    check(prefill_attention, dtype, counts, lengths, heads, kv_heads, dim, page_size, window)


def test_prefill_leaves_the_decode_rows_before_it_alone(dtype):
    counts, lengths = [1] * 70 + [20, 9], [5] * 70 + [40, 9]
    check(prefill_attention, dtype, counts, lengths, 4, 2, 128, 16, None, first_row=70)


@shapes
@pytest.mark.parametrize("lengths", [[1], [333], [64, 65], [1, 2, 63, 64, 65, 129, 17, 5, 90]])
def test_decode(dtype, lengths, heads, kv_heads, dim, page_size, window):
    check(decode_attention, dtype, [1] * len(lengths), lengths, heads, kv_heads, dim, page_size, window)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow for the interpreter")
def test_sizes_that_fill_a_gpu():
    lengths = torch.randint(1, 3000, (200,)).tolist()
    check(decode_attention, torch.bfloat16, [1] * 200, lengths, 32, 8, 128, 16, None)
    check(decode_attention, torch.bfloat16, [1], [40_000], 32, 8, 128, 16, None)
    check(prefill_attention, torch.bfloat16, [4000, 300, 1], [4000, 9000, 77], 32, 8, 128, 16, None)
