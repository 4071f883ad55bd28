"""The parts of the gated delta rule that work token by token: the convolution, the gates and the gated norm.

A decode does them all in one kernel, with the update of the state. A prefill has a kernel for those before
the update, and one for those after it.
"""

import triton
import triton.language as tl

from minisgl_kernels.attention.softmax_triton import find_tile
from minisgl_kernels.pdl_triton import wait_for_inputs
from minisgl_kernels.recurrent import gated_delta
from minisgl_kernels.recurrent.rows_triton import ROW_ARGUMENTS, load_past, read_stop

L2_EPS = tl.constexpr(gated_delta.L2_EPS)


@triton.jit(do_not_specialize=("ba", *ROW_ARGUMENTS[:-1]))
def decode(
    qkvz: tl.tensor, ba: tl.tensor, conv: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, norm: tl.tensor,
    eps: float, conv_state: tl.tensor, state: tl.tensor, out: tl.tensor,
    blocks: tl.tensor, snapshots: tl.tensor, slots: tl.tensor, lengths: tl.tensor, starts: tl.tensor,
    QKVZ_STRIDE: tl.constexpr, BA_STRIDE: tl.constexpr, RING_STRIDE: tl.constexpr, STATE_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK_VALUES: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One token of one value head, from its projections to its output.

    It updates BLOCK_VALUES columns of the state at a time, while the next ones load.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    head, row = tl.program_id(0), tl.program_id(1)
    token, slot, position = tl.load(starts + row), tl.load(slots + row), tl.load(lengths + row) - 1
    if tl.load(starts + row + 1) == token:
        wait_for_inputs()
        return

    key_dims, value_dims, values = tl.arange(0, KEY_DIM), tl.arange(0, VALUE_DIM), tl.arange(0, BLOCK_VALUES)
    block = tl.load(blocks + slot).to(tl.int64)
    state += block * STATE_STRIDE + (head * KEY_DIM + key_dims[:, None]) * VALUE_DIM + values[None, :]
    current = load_past(state, position - 1, "evict_first")
    ring = conv_state + block * RING_STRIDE
    q_at, v_at = head // GROUP * KEY_DIM + key_dims, 2 * KEYS + head * VALUE_DIM + value_dims
    q, q_tap = _convolve_past(ring, conv, q_at, position, WIDTH, CHANNELS)
    k, k_tap = _convolve_past(ring, conv, q_at + KEYS, position, WIDTH, CHANNELS)
    v, v_tap = _convolve_past(ring, conv, v_at, position, WIDTH, CHANNELS)
    rate, bias, weight = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head), tl.load(norm + value_dims)
    wait_for_inputs()

    qkvz += token.to(tl.int64) * QKVZ_STRIDE
    new_q, new_k = tl.load(qkvz + q_at), tl.load(qkvz + q_at + KEYS)
    new_v, z = tl.load(qkvz + v_at), tl.load(qkvz + v_at + HEADS * VALUE_DIM)
    beta, log_decay = _gates(ba + token.to(tl.int64) * BA_STRIDE + head, rate, bias, HEADS)
    # No program reads this entry of the ring, so the heads that share Q and K don't race.
    ring += position % WIDTH * CHANNELS
    if head % GROUP == 0:
        tl.store(ring + q_at, new_q)
        tl.store(ring + q_at + KEYS, new_k)
    tl.store(ring + v_at, new_v)

    q, k, v = _silu(q + new_q * q_tap), _silu(k + new_k * k_tap), _silu(v + new_v * v_tap)
    # Tensors are joined because each sum or exchange across warps costs barriers, whatever its size.
    squares, products = tl.split(tl.sum(tl.join(tl.join(q * q, k * k), tl.join(q * k, q * k)), 0))
    q_scale, k_scale = tl.split(tl.rsqrt(squares + L2_EPS))
    overlap, decay = tl.split(products)[0] * q_scale * k_scale, tl.exp(log_decay)
    q, k = tl.split(tl.join(q * q_scale, k * k_scale)[:, None, :])
    output = tl.zeros((VALUE_DIM,), tl.float32)
    for column in range(0, VALUE_DIM, BLOCK_VALUES):
        previous = tl.where(column + BLOCK_VALUES < VALUE_DIM, position - 1, -1)  # nothing follows the last
        following = load_past(state + column + BLOCK_VALUES, previous, "evict_first")
        from_q, from_k = tl.split(decay * tl.sum(tl.join(q * current, k * current), 0))
        update = beta * (tl.gather(v, column + values, 0) - from_k)
        tl.store(state + column, decay * current + k * update[None, :], eviction_policy="evict_first")
        # This is q @ the new state, without a second reduction.
        found = tl.gather(from_q + overlap * update, value_dims % BLOCK_VALUES, 0)
        output, current = tl.where(value_dims >= column, found, output), following
    out += token.to(tl.int64) * OUT_STRIDE + head * VALUE_DIM + value_dims
    tl.store(out, _gated_norm(output, z, weight, eps, KEY_DIM))


@triton.jit
def _convolve_past(
    ring: tl.tensor, conv: tl.tensor, channels: tl.tensor, position: tl.tensor,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return what the inputs before `position` add to its convolution, and the weight of its own input."""
    total = tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(WIDTH - 1):
        past = load_past(
            ring + (position + 1 + tap) % WIDTH * CHANNELS + channels, position + 1 + tap - WIDTH
        )
        total += past.to(tl.float32) * tl.load(conv + channels * WIDTH + tap).to(tl.float32)
    return total, tl.load(conv + channels * WIDTH + WIDTH - 1).to(tl.float32)


@triton.jit(do_not_specialize=("ba", *ROW_ARGUMENTS))
def convolve(
    qkvz: tl.tensor, ba: tl.tensor, conv: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor,
    conv_state: tl.tensor, qkv: tl.tensor, gates: tl.tensor,
    blocks: tl.tensor, snapshots: tl.tensor, slots: tl.tensor, lengths: tl.tensor, starts: tl.tensor,
    num_rows: int, QKVZ_STRIDE: tl.constexpr, BA_STRIDE: tl.constexpr, RING_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, SNAPSHOTS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Write one head of Q, K or V to `qkv`, for a tile of a row's tokens. V's programs also write `gates`."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    tile, part = tl.program_id(0) // (2 * KEY_HEADS + HEADS), tl.program_id(0) % (2 * KEY_HEADS + HEADS)
    row, start, count, begin = find_tile(starts, num_rows, tile, 1, TILE)
    if begin >= count:
        wait_for_inputs()
        return

    slot, length = tl.load(slots + row), tl.load(lengths + row)
    block, first, start = tl.load(blocks + slot), length - count, start.to(tl.int64)
    ring, end = conv_state + block.to(tl.int64) * RING_STRIDE, tl.minimum(begin + TILE, count)
    inputs, qkv = qkvz + start * QKVZ_STRIDE, qkv + start * CHANNELS
    snapshots += slot * SNAPSHOTS * 2
    wait_for_inputs()
    if part < 2 * KEY_HEADS:
        _convolve_head(
            inputs, ring, conv, qkv, part * KEY_DIM + tl.arange(0, KEY_DIM), first, begin, end,
            conv_state, snapshots, length, block,
            QKVZ_STRIDE, RING_STRIDE, CHANNELS, WIDTH, SNAPSHOTS, BLOCK, True,
        )  # fmt: skip
    else:
        head = part - 2 * KEY_HEADS
        tokens = start + tl.minimum(begin + tl.arange(0, TILE), end - 1)
        rate, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
        beta, log_decay = _gates(ba + tokens * BA_STRIDE + head, rate, bias, HEADS)
        _convolve_head(
            inputs, ring, conv, qkv, 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + tl.arange(0, VALUE_DIM),
            first, begin, end, conv_state, snapshots, length, block,
            QKVZ_STRIDE, RING_STRIDE, CHANNELS, WIDTH, SNAPSHOTS, BLOCK, False,
        )  # fmt: skip
        tl.store(gates + (tokens * HEADS + head) * 2, beta)
        tl.store(gates + (tokens * HEADS + head) * 2 + 1, log_decay)


@triton.jit
def _convolve_head(
    inputs: tl.tensor, ring: tl.tensor, conv: tl.tensor, qkv: tl.tensor, channels: tl.tensor,
    first: tl.tensor, begin: tl.tensor, end: tl.tensor,
    conv_state: tl.tensor, snapshots: tl.tensor, length: tl.tensor, block: tl.tensor,
    QKVZ_STRIDE: tl.constexpr, RING_STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    SNAPSHOTS: tl.constexpr, BLOCK: tl.constexpr, NORMALISE: tl.constexpr,
) -> None:  # fmt: skip
    """Convolve some channels of a row's tokens from `begin` up to `end`. Token 0 has position `first`."""
    taps = ()
    for tap in tl.static_range(WIDTH):
        weight = tl.load(conv + channels * WIDTH + tap).to(tl.float32)
        taps += (weight[None, :],)  # type: ignore[assignment]
    channels = channels[None, :]
    for at in range(begin, end, BLOCK):
        tokens = at + tl.arange(0, BLOCK)[:, None]
        mixed = tl.zeros((BLOCK, channels.shape[1]), tl.float32)
        for tap in tl.static_range(WIDTH):
            seen = tl.minimum(tokens, end - 1) + tap + 1 - WIDTH
            found = _load_inputs(inputs, ring, seen, channels, first, QKVZ_STRIDE, CHANNELS, WIDTH)
            mixed += found.to(tl.float32) * taps[tap]
        mixed = _silu(mixed)
        if NORMALISE:
            mixed = _l2_norm(mixed)
        tl.store(qkv + tokens.to(tl.int64) * CHANNELS + channels, mixed, tokens < end)

    if begin == 0:  # Only a row's first tile reads its ring, so that tile also writes it, last of all.
        for index in range(SNAPSHOTS + 1):
            stop, target = read_stop(snapshots, index, length, block, SNAPSHOTS)
            if (first < stop) & (stop <= length):
                back = 1 + tl.arange(0, BLOCK)[:, None]
                last = stop - tl.minimum(back, WIDTH - 1)
                kept = _load_inputs(inputs, ring, last - first, channels, first, QKVZ_STRIDE, CHANNELS, WIDTH)
                tl.debug_barrier()
                entries = conv_state + target * RING_STRIDE + (last + WIDTH) % WIDTH * CHANNELS
                tl.store(entries + channels, kept, back < WIDTH)


@triton.jit
def _load_inputs(
    inputs: tl.tensor, ring: tl.tensor, tokens: tl.tensor, channels: tl.tensor, first: tl.tensor,
    QKVZ_STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The convolution's inputs at a row's `tokens`. Those below 0 are of earlier steps, and in the ring."""
    earlier = ring + (first + tokens + WIDTH) % WIDTH * CHANNELS
    found = tl.where(tokens < 0, earlier, inputs + tokens.to(tl.int64) * QKVZ_STRIDE)
    return load_past(found + channels, first + tokens)


@triton.jit(do_not_specialize=("starts", "num_rows"))
def gated_norm(
    z: tl.tensor, norm: tl.tensor, eps: float, out: tl.tensor, starts: tl.tensor, num_rows: int,
    Z_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, BLOCK: tl.constexpr,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Norm and gate BLOCK (token, head) pairs of the rows' outputs, in place."""
    pairs, dims = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, VALUE_DIM)[None, :]
    tokens, columns = (pairs // HEADS).to(tl.int64), pairs % HEADS * VALUE_DIM + dims
    inside = (tokens >= tl.load(starts)) & (tokens < tl.load(starts + num_rows))
    weight = tl.load(norm + dims)
    wait_for_inputs()
    out += tokens * OUT_STRIDE + columns
    outputs = tl.load(out, inside, other=0.0).to(tl.float32)
    gate = tl.load(z + tokens * Z_STRIDE + columns, inside, other=0.0)
    tl.store(out, _gated_norm(outputs, gate, weight, eps, KEY_DIM), inside)


@triton.jit
def _gated_norm(
    outputs: tl.tensor, z: tl.tensor, weight: tl.tensor, eps: float, KEY_DIM: tl.constexpr
) -> tl.tensor:
    outputs *= KEY_DIM**-0.5  # Q's scale, applied late to keep float16 outputs clear of underflow
    mean_square = tl.sum(outputs * outputs, -1, keep_dims=True) / outputs.shape[-1]
    return outputs * tl.rsqrt(mean_square + eps) * weight.to(tl.float32) * _silu(z.to(tl.float32))


@triton.jit
def _gates(
    b: tl.tensor, rate: tl.tensor, bias: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return beta and the logarithm of the decay, given pointers to a head's b."""
    a = tl.load(b + HEADS).to(tl.float32) + bias
    softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
    return tl.sigmoid(tl.load(b).to(tl.float32)), -rate * softplus


@triton.jit
def _l2_norm(heads: tl.tensor) -> tl.tensor:
    return heads * tl.rsqrt(tl.sum(heads * heads, -1, keep_dims=True) + L2_EPS)


@triton.jit
def _silu(numbers: tl.tensor) -> tl.tensor:
    return numbers / (1 + tl.exp2(numbers * -1.4426950408889634))  # `exp` takes more instructions
