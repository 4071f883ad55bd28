"""The gated delta rule's kernels, against a plain loop over tokens in float64."""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from minisgl_kernels.recurrent.gated_delta import GatedDeltaWeights
from minisgl_kernels.recurrent.rows import StateRows
from minisgl_kernels.selection import choose_kernels

WIDTH = 4
TINY = (1, 2, 32, 16)  # key heads, value heads, key_dim, value_dim
REAL = (16, 48, 128, 128)
# For the mean and the largest error. Where a token's terms nearly cancel, the norm magnifies their rounding.
TOLERANCES = {torch.float32: (1e-5, 3e-5), torch.float16: (3e-3, 4e-3), torch.bfloat16: (3e-2, 0.15)}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
both_twins = pytest.mark.parametrize(  # Triton's interpreter takes seconds
    "triton",
    [False, pytest.param(True, marks=() if torch.cuda.is_available() else pytest.mark.slow)],
    ids=["torch", "triton"],
)


class Layer:
    """Random weights and sequences, and blocks that start as NaN. Sequence i has slot i and block i + 1."""

    def __init__(self, lengths, dtype, shape=TINY, spare_blocks=4):
        self.shape, self.dtype, self.tolerances = shape, dtype, TOLERANCES[dtype]
        key_heads, heads, key_dim, value_dim = shape
        self.channels = 2 * key_heads * key_dim + heads * value_dim
        self.weights = GatedDeltaWeights(
            (torch.randn(self.channels, WIDTH) / 2).to(dtype),
            torch.linspace(-5, 1, heads),
            torch.randn(heads),
            (torch.rand(value_dim) + 0.5).to(dtype),
            1e-6,
        )
        self.columns = self.channels + heads * value_dim
        self.inputs = [torch.randn(length, self.columns + 2 * heads).to(dtype) for length in lengths]
        self.outputs = [torch.empty(0, heads * value_dim, dtype=dtype) for _ in lengths]
        blocks = 1 + len(lengths) + spare_blocks
        self.conv_state = torch.full((blocks, 2, WIDTH, self.channels), torch.nan, dtype=dtype)[:, 1]
        self.state = torch.full((blocks, 2, heads, key_dim, value_dim), torch.nan)[:, 1]

    def step(self, kernel, counts, snapshots=None):
        """Give each sequence in `counts` so many more tokens. `snapshots` has its (length, block) pairs."""
        slots, done = list(counts), [len(outputs) for outputs in self.outputs]
        padding = torch.full_like(self.inputs[0][:1], torch.nan).expand(3, -1)
        new = [self.inputs[slot][done[slot] :][:count] for slot, count in counts.items()]
        inputs, starts = torch.cat([padding, *new, padding]), list(accumulate(counts.values(), initial=3))
        table = torch.zeros(len(done), 3, 2, dtype=torch.int32)
        for slot, pairs in (snapshots or {}).items():
            table[slot, : len(pairs)] = torch.tensor(pairs)
        blocks, *per_row = (
            torch.tensor(numbers, dtype=torch.int32)
            for numbers in (range(1, len(done) + 1), slots, [done[s] + counts[s] for s in slots], starts)
        )
        out = torch.full((len(inputs), self.outputs[0].shape[1]), 7, dtype=self.dtype)
        qkvz, ba = inputs.tensor_split([self.columns], dim=1)
        kernel(qkvz, ba, self.weights, self.conv_state, self.state, StateRows(blocks, table, *per_row), out)
        assert (out[:3] == 7).all() and (out[-3:] == 7).all()
        for slot, rows in zip(slots, out[3:-3].split(list(counts.values())), strict=True):
            self.outputs[slot] = torch.cat([self.outputs[slot], rows])

    def token_loop(self, slot, length):
        """The outputs of a sequence's first tokens, and the state after them."""
        key_heads, heads, key_dim, value_dim = self.shape
        conv, a_log, dt_bias, norm = (weight.double() for weight in self.weights[:4])
        sizes = [self.channels, heads * value_dim, heads, heads]
        qkv, z, b, a = self.inputs[slot][:length].double().split(sizes, dim=1)
        qkv = F.pad(qkv, (0, 0, WIDTH - 1, 0))
        qkv = F.silu(sum(qkv[tap : tap + length] * conv[:, tap] for tap in range(WIDTH)))
        q, k, v = qkv.split([key_heads * key_dim, key_heads * key_dim, heads * value_dim], dim=1)
        q, k = (x.view(length, -1, 1, key_dim).repeat_interleave(heads // key_heads, 1) for x in (q, k))
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        v, beta = v.view(length, heads, 1, value_dim), b.sigmoid()[..., None, None]
        decay = (-a_log.exp() * F.softplus(a + dt_bias)).exp()[..., None, None]
        state, outputs = torch.zeros(heads, key_dim, value_dim, dtype=torch.float64), torch.empty_like(v)
        for t in range(length):
            state = state * decay[t]
            state = state + k[t].mT * beta[t] * (v[t] - k[t] @ state)
            outputs[t] = q[t] @ state
        outputs = F.rms_norm(outputs / key_dim**0.5, [value_dim], norm, self.weights.eps)
        return outputs.flatten(1) * F.silu(z), state

    def check_block(self, block, slot, length, state=None):
        state = self.token_loop(slot, length)[1] if state is None else state
        self.assert_close(self.state[block], state)
        for position in range(max(length - WIDTH + 1, 0), length):
            expected = self.inputs[slot][position, : self.channels]
            assert torch.equal(self.conv_state[block, position % WIDTH], expected)

    def check(self):
        for slot, outputs in enumerate(self.outputs):
            if len(outputs):
                expected, state = self.token_loop(slot, len(outputs))
                self.assert_close(outputs, expected)
                self.check_block(slot + 1, slot, len(outputs), state)
            else:
                assert self.state[slot + 1].isnan().all() and self.conv_state[slot + 1].isnan().all()
        assert self.state[0].isnan().all() and self.conv_state[0].isnan().all()

    def assert_close(self, actual, expected):
        """Compares each token's output, or each head's state."""
        errors = (actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
        mean, largest = self.tolerances
        assert errors.mean() < mean and errors.max() < largest


@both_twins
def test_uneven_rows_go_on_across_prefills_and_decodes(triton, dtype):
    kernels, layer = choose_kernels(triton), Layer([140, 1, 70, 4], dtype)
    layer.step(kernels.gated_delta_prefill, {2: 2, 1: 0, 0: 70})
    layer.step(kernels.gated_delta_decode, {3: 1, 2: 1, 1: 0})
    layer.step(kernels.gated_delta_prefill, {1: 0, 0: 65, 3: 1, 2: 64})
    layer.step(kernels.gated_delta_decode, {0: 1, 3: 1})
    layer.check()


@both_twins
def test_a_decode_of_many_rows_starts_or_continues_each(triton):
    kernels, rows = choose_kernels(triton), 200 if torch.cuda.is_available() else 5
    layer = Layer([2] * rows, torch.float32)
    layer.step(kernels.gated_delta_decode, {0: 1, 2: 1})
    layer.step(kernels.gated_delta_decode, dict.fromkeys(range(rows), 0) | {0: 1, 2: 1, rows - 1: 1})
    layer.check()


@both_twins
def test_snapshots_hold_the_state_at_any_length(triton):
    prefill, layer = choose_kernels(triton).gated_delta_prefill, Layer([90, 9], torch.float32, spare_blocks=7)
    layer.step(prefill, {0: 5, 1: 3}, {0: [(2, 3), (6, 9)]})
    layer.step(prefill, {0: 85, 1: 6}, {0: [(69, 4), (6, 5), (80, 6)], 1: [(3, 9), (9, 7), (5, 8)]})
    layer.check()
    for block, slot, length in [(3, 0, 2), (4, 0, 69), (5, 0, 6), (6, 0, 80), (7, 1, 9), (8, 1, 5)]:
        layer.check_block(block, slot, length)
    assert layer.state[9].isnan().all() and layer.conv_state[9].isnan().all()  # lengths outside the step


@both_twins
@pytest.mark.parametrize("a_log", [-12, 5], ids=["no decay", "strong decay"])
def test_repeated_tokens_stay_accurate(triton, dtype, a_log):
    layer = Layer([128], dtype)
    layer.weights.a_log.fill_(a_log)
    inputs, heads = layer.inputs[0], TINY[1]
    inputs[:] = inputs[0].clone()
    inputs[:, -2 * heads : -heads] = 8  # beta is nearly 1
    inputs[40:, -heads:] = -9  # and from here the decay is weak
    layer.step(choose_kernels(triton).gated_delta_prefill, {0: 128})
    layer.check()


@both_twins
def test_invariant_kernels_give_the_same_bits_however_the_tokens_come(triton, dtype):
    kernels, scale = choose_kernels(triton, invariant=True), 20 if torch.cuda.is_available() else 1
    shape = REAL if scale > 1 and dtype == torch.bfloat16 else TINY
    whole, pieces = (Layer([7 * scale, 3], dtype, shape) for _ in range(2))
    pieces.weights, pieces.inputs = whole.weights, whole.inputs
    whole.step(kernels.gated_delta_prefill, {0: 7 * scale}, {0: [(2 * scale + 1, 3)]})
    pieces.step(kernels.gated_delta_prefill, {1: 3, 0: 2 * scale})
    pieces.step(kernels.gated_delta_decode, {0: 1})
    assert torch.equal(pieces.state[1], whole.state[3])
    pieces.step(kernels.gated_delta_prefill, {0: 5 * scale - 1})
    assert torch.equal(pieces.outputs[0], whole.outputs[0]) and torch.equal(pieces.state[1], whole.state[1])
    pieces.check()


@needs_gpu
@pytest.mark.parametrize("shape", [REAL, (16, 32, 128, 128)])
def test_real_widths_with_many_rows(shape):
    counts = dict(enumerate([300, 0, 1, 64, 129, *[0, 3] * 10]))
    kernels, layer = (
        choose_kernels(True),
        Layer([count + 2 for count in counts.values()], torch.bfloat16, shape),
    )
    layer.step(kernels.gated_delta_prefill, counts, {0: [(100, 26), (256, 27)]})
    layer.step(kernels.gated_delta_decode, dict.fromkeys(counts, 1))
    layer.step(kernels.gated_delta_prefill, dict.fromkeys(counts, 1))
    layer.check()
    layer.check_block(26, 0, 100)
    layer.check_block(27, 0, 256)


@needs_gpu
def test_the_error_stays_small_over_32k_tokens():
    layer = Layer([32768], torch.bfloat16, REAL)
    layer.weights.a_log.copy_(torch.linspace(-12, 1, REAL[1]))
    layer.tolerances = 1e-2, 5e-2
    for _ in range(4):
        layer.step(choose_kernels(True).gated_delta_prefill, {0: 8192})
    layer.check()


def test_the_twins_leave_the_same_outputs_and_states():
    first, second = (Layer([9], torch.float32) for _ in range(2))
    second.weights, second.inputs = first.weights, first.inputs
    for layer, kernels in ((first, choose_kernels(False)), (second, choose_kernels(True))):
        layer.step(kernels.gated_delta_prefill, {0: 8}, {0: [(5, 2)]})
        layer.step(kernels.gated_delta_decode, {0: 1})
    first.assert_close(second.outputs[0], first.outputs[0])
    first.assert_close(second.state[1:3], first.state[1:3])
