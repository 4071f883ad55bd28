"""How a prefill advances the gated delta rule's state: in chunks on the tensor cores, or token by token.

A row's chunks end at every CHUNK-th of its tokens, and at its snapshots. With S the state before a chunk:

    U = solution (V - from_start K S)
    outputs = from_start Q S + scores U
    S = from_start[-1] S + (to_end K)ᵀ U

U is what the tokens add to the state. `from_start` and `to_end` are the decays between each token and the
chunk's ends. They, `solution` and `scores` don't depend on S, so `solve` finds them for all chunks at once,
and only `scan` goes through a row in order.
"""

import triton
import triton.language as tl

from minisgl_kernels.attention.softmax_triton import find_tile
from minisgl_kernels.pdl_triton import wait_for_inputs
from minisgl_kernels.recurrent import gated_delta
from minisgl_kernels.recurrent.rows_triton import ROW_ARGUMENTS, load_past, next_stop, read_stop

CHUNK = tl.constexpr(gated_delta.CHUNK)
_LEVELS = tl.constexpr(gated_delta.CHUNK.bit_length() - 1)


@triton.jit(do_not_specialize=ROW_ARGUMENTS)
def solve(
    qkv: tl.tensor, gates: tl.tensor, matrices: tl.tensor, decays: tl.tensor,
    blocks: tl.tensor, snapshots: tl.tensor, slots: tl.tensor, lengths: tl.tensor, starts: tl.tensor,
    num_rows: int, SNAPSHOTS: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """For one value head and CHUNK tokens, write (solution, scores) and (from_start, to_end)."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    EXACT: tl.constexpr = qkv.dtype.element_ty == tl.float32
    head = tl.program_id(0) % HEADS
    row, start, count, begin = find_tile(starts, num_rows, tl.program_id(0) // HEADS, 1, CHUNK)
    if begin >= count:
        wait_for_inputs()
        return

    snapshots += tl.load(slots + row) * SNAPSHOTS * 2
    first, end = tl.load(lengths + row) - count, tl.minimum(begin + CHUNK, count)
    qkv += head // (HEADS // KEY_HEADS) * KEY_DIM
    wait_for_inputs()
    while begin < end:
        stop = next_stop(snapshots, first, begin, end, SNAPSHOTS)
        token, i = (start + begin).to(tl.int64), tl.arange(0, CHUNK)
        inside, pair = i < stop - begin, (token * HEADS + head) * 2
        q_at = qkv + token * CHANNELS + (i[:, None] * CHANNELS + tl.arange(0, KEY_DIM)[None, :])
        q = tl.load(q_at, inside[:, None], other=0.0)
        k = tl.load(q_at + KEY_HEADS * KEY_DIM, inside[:, None], other=0.0)
        beta = tl.load(gates + pair + i * HEADS * 2, inside, other=0.0)
        # A stronger decay leaves nothing either, and would cost the sums their precision.
        log_decay = tl.maximum(tl.load(gates + pair + 1 + i * HEADS * 2, inside, other=0.0), -30.0)
        total = tl.cumsum(log_decay.to(tl.float64 if EXACT else tl.float32), 0)
        tl.store(decays + pair + i * HEADS * 2, tl.exp(total.to(tl.float32)), inside)
        tl.store(decays + pair + 1 + i * HEADS * 2, tl.exp((tl.min(total) - total).to(tl.float32)), inside)

        gaps = (total[:, None] - total[None, :]).to(tl.float32)
        between = tl.exp(tl.where(i[:, None] >= i[None, :], gaps, float("-inf")))
        solution_at = matrices + pair * CHUNK + (i[:, None] * (HEADS * 2 * CHUNK) + i[None, :])
        tl.store(solution_at + CHUNK, _dot(q, tl.trans(k)) * between, inside[:, None])
        # The inverse's entries are at most about 1, so float16 has the range, and more digits than bfloat16.
        system = (_dot(k, tl.trans(k)) * between * beta[:, None]).to(tl.float32 if EXACT else tl.float16)
        tl.store(solution_at, _invert(system) * beta[None, :], inside[:, None])
        begin = stop


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """Invert a lower triangular matrix, taking its diagonal as ones.

    Each round doubles the diagonal blocks that are inverted, as [[A, 0], [C, B]]⁻¹ has -B⁻¹ C A⁻¹ in its
    corner. A series in the matrix's powers would take as many products, and blow up when keys repeat.
    """
    differing = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(differing == 0, 1.0, tl.where(differing == 1, -lower.to(tl.float32), 0.0))
    for level in range(1, _LEVELS):
        corners, rounded = tl.where(differing >> level == 1, -lower, 0.0), inverse.to(lower.dtype)
        inverse = _dot(_dot(rounded, corners.to(lower.dtype)).to(lower.dtype), rounded, inverse)
    return inverse


@triton.jit(do_not_specialize=ROW_ARGUMENTS)
def scan(
    qkv: tl.tensor, factors: tl.tensor, matrices: tl.tensor | None, state: tl.tensor, out: tl.tensor,
    blocks: tl.tensor, snapshots: tl.tensor, slots: tl.tensor, lengths: tl.tensor, starts: tl.tensor,
    num_rows: int, STATE_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, SNAPSHOTS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr, STAGES: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Take some columns of one head's state through some rows, and write the outputs, not yet normed.

    `solve` gives `matrices` and `factors`. Without `matrices` it goes by token, and `factors` are the gates.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    column = tl.program_id(0) * BLOCK_VALUES
    head, key_dims, values = column // VALUE_DIM, tl.arange(0, KEY_DIM), tl.arange(0, BLOCK_VALUES)
    queries, out = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM, out + column
    state += head * KEY_DIM * VALUE_DIM + tl.program_id(0) % (VALUE_DIM // BLOCK_VALUES) * BLOCK_VALUES
    tile = key_dims[:, None] * VALUE_DIM + values[None, :]
    wait_for_inputs()
    for row in range(tl.program_id(1), num_rows, tl.num_programs(1)):
        start = tl.load(starts + row)
        count = tl.load(starts + row + 1) - start
        if count > 0:
            slot, length = tl.load(slots + row), tl.load(lengths + row)
            block, first, stops = tl.load(blocks + slot), length - count, snapshots + slot * SNAPSHOTS * 2
            current = load_past(state + block.to(tl.int64) * STATE_STRIDE + tile, first - 1)
            done = count * 0
            while done < count:
                stop = next_stop(stops, first, done, count, SNAPSHOTS)
                if matrices is None:
                    for at in range(start + done, start + stop):
                        token = tl.cast(at, tl.int64)
                        q_at, gates = (
                            queries + token * CHANNELS + key_dims,
                            factors + (token * HEADS + head) * 2,
                        )
                        q, k = tl.load(q_at).to(tl.float32), tl.load(q_at + KEYS).to(tl.float32)
                        v = tl.load(qkv + token * CHANNELS + 2 * KEYS + column + values).to(tl.float32)
                        current, output = _advance_token(current, q, k, v, tl.load(gates), tl.load(gates + 1))
                        tl.store(out + token * OUT_STRIDE + values, output)
                else:
                    current = _advance_chunks(
                        current, queries, qkv + 2 * KEYS + column, factors + head * 2,
                        matrices + head * 2 * CHUNK, out, start, done, stop,
                        KEYS, CHANNELS, HEADS, OUT_STRIDE, STAGES,
                    )  # fmt: skip
                for index in range(SNAPSHOTS + 1):
                    saved_length, target = read_stop(stops, index, length, block, SNAPSHOTS)
                    if saved_length == first + stop:
                        tl.store(state + target * STATE_STRIDE + tile, current)
                done = stop


@triton.jit
def _advance_chunks(
    state: tl.tensor, queries: tl.tensor, values: tl.tensor, decays: tl.tensor, matrices: tl.tensor,
    out: tl.tensor, start: tl.tensor, done: tl.tensor, stop: tl.tensor,
    KEYS: tl.constexpr, CHANNELS: tl.constexpr, HEADS: tl.constexpr, OUT_STRIDE: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the state after a row's tokens from `done` up to `stop`, and write their outputs.

    All is transposed. What depends on the state is then each product's left side, which stays in registers.
    """
    dtype: tl.constexpr = queries.dtype.element_ty
    i = tl.arange(0, CHUNK)
    key_dims, value_dims = tl.arange(0, state.shape[0])[None, :], tl.arange(0, state.shape[1])[None, :]
    state = tl.trans(state)
    for chunk in tl.range(done // CHUNK, (stop + CHUNK - 1) // CHUNK, num_stages=STAGES):
        begin = tl.maximum(chunk * CHUNK, done)
        count, token = tl.minimum(chunk * CHUNK + CHUNK, stop) - begin, (start + begin).to(tl.int64)
        inside, decays_at = (i < count)[:, None], decays + token * HEADS * 2
        whole = tl.load(decays_at + (count - 1) * HEADS * 2)
        both = tl.load(decays_at + (i[:, None] * HEADS * 2 + tl.arange(0, 2)[None, :]), inside, other=0.0)
        from_start, to_end = tl.split(both)
        q_at = queries + token * CHANNELS + (i[:, None] * CHANNELS + key_dims)
        solution_at = matrices + token * HEADS * 2 * CHUNK + (i[:, None] * (HEADS * 2 * CHUNK) + i[None, :])

        rounded = state.to(dtype)
        outputs = _dot(rounded, tl.trans(tl.load(q_at, inside, other=0.0))) * from_start[None, :]
        k = tl.load(q_at + KEYS, inside, other=0.0)
        recalled = (_dot(rounded, tl.trans(k)) * -from_start[None, :]).to(dtype)
        v = tl.load(values + token * CHANNELS + (i[:, None] * CHANNELS + value_dims), inside, other=0.0)
        solution = tl.load(solution_at, inside, other=0.0)
        # V has a product of its own, since only a product's operands are fetched ahead into shared memory.
        updates = _dot(recalled, tl.trans(solution), _dot(tl.trans(v), tl.trans(solution)))
        outputs = _dot(updates.to(dtype), tl.trans(tl.load(solution_at + CHUNK, inside, other=0.0)), outputs)
        state = _dot((updates * to_end[None, :]).to(dtype), k, state * whole)
        tl.store(out + token * OUT_STRIDE + (i[:, None] * OUT_STRIDE + value_dims), tl.trans(outputs), inside)
    return tl.trans(state)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, addend: tl.tensor | None = None) -> tl.tensor:
    return tl.dot(left, right, addend, input_precision="ieee")


@triton.jit
def _advance_token(
    state: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, beta: tl.tensor, log_decay: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the state [keys, values] after one token, and the token's output."""
    state *= tl.exp(log_decay)
    state += k[:, None] * (beta * (v - tl.sum(k[:, None] * state, 0)))[None, :]
    return state, tl.sum(q[:, None] * state, 0)
