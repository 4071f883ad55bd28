"""Splitting layers into cache groups whose pages are the same size."""

import math
from collections import Counter

import pytest

from minisgl.kvcache.grouping import LayerKind, group_layers


def two_kinds(sliding, full, widths=(1, 1)):
    layers = list(range(sliding + full))
    return [LayerKind(8, layers[:sliding], widths[0]), LayerKind(None, layers[sliding:], widths[1])]


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ({None: [0, 1, 2]}, [(None, [0, 1, 2])]),
        ({8: [0, 1, 3, 4], None: [2, 5]}, [(8, [0, 1]), (8, [3, 4]), (None, [2, 5])]),
        ({None: [0, 1], 8: [2, 3, 4]}, [(None, [0]), (None, [1]), (8, [2]), (8, [3]), (8, [4])]),
    ],
)
def test_layers_form_the_fewest_groups_of_equal_size(kinds, expected):
    groups = group_layers([LayerKind(window, layers, 64) for window, layers in kinds.items()])
    assert groups == [(*group, table, 1) for table, group in enumerate(expected)]


def test_counts_that_divide_into_a_dozen_groups_are_never_padded():
    for sliding in range(1, 40):
        for full in range(1, 20):
            if sliding + full <= 12 * (size := math.gcd(sliding, full)):
                assert {len(group.layers) for group in group_layers(two_kinds(sliding, full))} == {size}


@pytest.mark.parametrize(
    ("counts", "widths", "sliding", "full", "strides"),
    [
        ((22, 4), (256, 256), [4] * 5 + [2], [4], (1, 1)),
        ((29, 5), (1024, 1024), [5] * 5 + [4], [5], (1, 1)),
        ((52, 10), (2048, 2048), [10] * 5 + [2], [10], (1, 1)),
        ((50, 10), (16 * 256, 4 * 512), [5] * 10, [10], (1, 2)),
        ((50, 10), (2 * 256, 512), [10] * 5, [10], (1, 1)),  # the same on 8 ranks, which copy its KV heads
        ((25, 5), (8 * 256, 2 * 512), [3] * 8 + [1], [5], (1, 2)),
        ((20, 4), (2 * 256, 2 * 512), [4] * 5, [2, 2], (2, 1)),
        ((27, 1), (64, 64), [1] * 27, [1], (1, 1)),  # fewer tables would double the full layer's memory
    ],
)
def test_real_models_get_few_tables_and_little_padding(counts, widths, sliding, full, strides):
    groups = group_layers(two_kinds(*counts, widths))
    assert [len(group.layers) for group in groups] == sliding + full
    assert [group.stride for group in groups] == [strides[0]] * len(sliding) + [strides[1]] * len(full)
    assert Counter(layer for group in groups for layer in group.layers) == Counter(range(sum(counts)))
