import itertools

import pytest
import torch

from minisgl_kernels.attention.decode import SharedPrefixes, decode_attention, schedule_decode
from minisgl_kernels.attention.prefill import prefill_attention
from minisgl_kernels.attention.rows import kv_indices_of
from minisgl_kernels.gemm.quantised import FP8
from tests.kernels.twins import assert_close, ints, scattered_rows, twins

shapes = pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "page_size", "window"),
    [(4, 2, 128, 16, None), (3, 1, 64, 1, None), (5, 1, 80, 3, 37), (2, 2, 8, 4, 1)],
)


def check(
    dtype,
    counts,
    lengths,
    heads,
    kv_heads,
    dim,
    page_size,
    window,
    first_row=0,
    attend=None,
    groups=(),
    fp8=False,
    scale=None,
    sinks=None,
):
    rows, num_pages = scattered_rows(counts, lengths, page_size)
    for shared, (leader, *others) in groups:
        num_shared = -(-shared // page_size)
        rows.page_table[rows.slots[others], :num_shared] = rows.page_table[
            rows.slots[leader], :num_shared
        ].clone()
    # Cells that belong to no row hold NaN, so a read of one shows even if its weight is zero.
    caches = torch.full((2, num_pages * page_size, kv_heads, dim), torch.nan, dtype=dtype)
    for slot, length in zip(rows.slots, lengths, strict=True):
        kv_indices = kv_indices_of(rows.page_table, slot, torch.arange(length), page_size)
        caches[:, kv_indices] = torch.randn(2, length, kv_heads, dim, dtype=dtype)
    keys, values = caches.to(FP8 if fp8 else dtype).view(2, num_pages, page_size, kv_heads, dim)
    queries = 2 * torch.randn(sum(counts) + 3, heads, dim, dtype=dtype)
    rows = type(rows)(rows.page_table, *(column[first_row:] for column in rows[1:]))

    reference, triton = twins(prefill_attention)
    expected, actual = torch.full_like(queries, 7).float(), torch.full_like(queries, 7)
    reference(queries.float(), keys.float(), values.float(), expected, rows, window, scale=scale, sinks=sinks)
    (attend or triton)(queries, keys, values, actual, rows, window, scale=scale, sinks=sinks)
    assert_close(actual, expected)


def check_decode(dtype, lengths, *shape, num_splits=5, groups=(), fp8=False, scale=None, sinks=None):
    shared = None
    if groups:
        members = [row for _, rows in groups for row in rows]
        starts = itertools.accumulate([len(rows) for _, rows in groups] + [0, 0], initial=0)
        by_row = {row: length for length, rows in groups for row in rows}
        shared = SharedPrefixes(
            ints([by_row.get(row, 0) for row in range(len(lengths))]), ints(members), ints([*starts])
        )

    def attend(queries, keys, values, out, rows, window, scale, sinks):
        expected, schedule = (
            twin(rows.lengths, shared and shared.lengths, window, num_splits)
            for twin in twins(schedule_decode)
        )
        assert [part.tolist() for part in schedule] == [part.tolist() for part in expected]
        twins(decode_attention)[1](queries, keys, values, out, rows, window, schedule, shared, scale, sinks)

    check(
        dtype,
        [min(length, 1) for length in lengths],
        lengths,
        *shape,
        attend=attend,
        groups=groups,
        fp8=fp8,
        scale=scale,
        sinks=sinks,
    )


@shapes
def test_prefill_with_cached_prefixes_and_uneven_rows(dtype, heads, kv_heads, dim, page_size, window):
    counts, lengths = [70, 1, 33, 64, 2, 0], [70, 130, 200, 64, 2, 0]
    check(dtype, counts, lengths, heads, kv_heads, dim, page_size, window)


def test_prefill_leaves_the_decode_rows_before_it_alone(dtype):
    counts, lengths = [1] * 70 + [20, 9], [5] * 70 + [40, 9]
    check(dtype, counts, lengths, 4, 2, 128, 16, None, first_row=70)


@shapes
@pytest.mark.parametrize("lengths", [[1], [333], [64, 65, 0, 0], [1, 2, 63, 64, 65, 129, 17, 5, 90]])
def test_decode(dtype, lengths, heads, kv_heads, dim, page_size, window):
    check_decode(dtype, lengths, heads, kv_heads, dim, page_size, window)


def test_decode_with_more_parts_or_rows_than_a_tile_holds(dtype):
    check_decode(dtype, [1300, 3], 2, 1, 16, 16, None, num_splits=40)
    check_decode(dtype, [2] * 260, 1, 1, 16, 16, None, num_splits=3)


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "page_size"), [(4, 2, 128, 16), (21, 1, 80, 3)])
def test_decode_with_shared_prefixes(dtype, heads, kv_heads, dim, page_size):
    groups = [(192, [5, 0, 3, 6]), (64, [1, 4])]
    check_decode(
        dtype, [193, 65, 90, 300, 200, 210, 256, 0], heads, kv_heads, dim, page_size, None, groups=groups
    )


def test_a_given_scale_replaces_the_usual_one(dtype):
    check(dtype, [20], [70], 2, 1, 16, 16, None, scale=0.1)
    check_decode(dtype, [70, 65], 2, 1, 16, 16, None, groups=[(64, [0, 1])], scale=0.1)


def test_an_fp8_cache_is_read_as_exactly_as_its_floats(dtype):
    check(dtype, [20, 3], [70, 3], 4, 2, 32, 16, None, fp8=True)
    check_decode(dtype, [70, 65, 1], 4, 2, 32, 16, None, groups=[(64, [0, 1])], fp8=True)


@pytest.mark.parametrize("fp8", [False, True])
def test_heads_of_256_in_groups_of_six(fp8):
    dtype, shape = torch.bfloat16 if torch.cuda.is_available() else torch.float16, (6, 1, 256, 16, None)
    check(dtype, [45, 3], [80, 3], *shape, fp8=fp8)
    check_decode(dtype, [70, 65, 1], *shape, num_splits=2, groups=[(64, [0, 1])], fp8=fp8)


def test_heads_of_256_in_float32():
    check(torch.float32, [5], [40], 6, 1, 256, 16, None)
    check_decode(torch.float32, [70, 65], 3, 1, 256, 16, None, num_splits=2, groups=[(64, [0, 1])])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow for the interpreter")
def test_sizes_that_fill_a_gpu():
    shape = (32, 8, 128, 16, None)
    check_decode(torch.bfloat16, torch.randint(1, 3000, (200,)).tolist(), *shape, num_splits=66)
    check_decode(torch.bfloat16, [40_000], *shape, num_splits=16)
    lengths = torch.randint(2049, 2500, (100,)).tolist()
    check_decode(torch.bfloat16, lengths, *shape, num_splits=66, groups=[(2048, list(range(90)))])
    check(torch.bfloat16, [4000, 300, 1], [4000, 9000, 77], *shape)
    check_decode(torch.bfloat16, [130_000, 5], *shape, num_splits=16, fp8=True)
    check_decode(torch.bfloat16, lengths, *shape, num_splits=66, fp8=True)
    check(torch.bfloat16, [2000], [130_000], *shape, fp8=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow for the interpreter")
def test_heads_of_256_that_fill_a_gpu():
    shape = (24, 4, 256, 16, None)
    check(torch.bfloat16, [1000, 300, 1], [1000, 9000, 77], *shape)
    check_decode(torch.bfloat16, torch.randint(1, 1000, (100,)).tolist(), *shape, num_splits=66)
