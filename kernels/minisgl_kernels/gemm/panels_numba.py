"""The twin of panels.py. Its inner loop is written in LLVM's vectors, which any processor's backend takes."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from minisgl_kernels.cpu_numba import NOTHING, array, exp, floats, jit, kernel, normalise
from minisgl_kernels.elementwise.activation import activate_and_multiply
from minisgl_kernels.gemm.epilogue import Epilogue
from minisgl_kernels.gemm.panels import Panels

_TILE_ROWS = 6  # their 12 sums, 2 weights and an input fill AVX2's 16 registers
_BLOCK_BYTES = 2**17  # of inputs, which stay in the L2 cache while all of a thread's panels pass
_PREFETCH_BYTES = 2048


def _emit_tile(
    builder: Any, rows: int, lanes: int, x: Any, panel: Any, out: Any, k: Any, stride: Any
) -> None:
    """Emits out[:rows, :2 * lanes] = x[:rows] @ panel, with all the sums in registers."""
    int32, byte_pointer = ir.IntType(32), ir.IntType(8).as_pointer()
    vector, words = ir.VectorType(ir.FloatType(), lanes), ir.VectorType(int32, lanes)
    fma, prefetch = (
        cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, arguments), name)
        for name, result, arguments in (
            (f"llvm.fmuladd.v{lanes}f32", vector, [vector] * 3),
            ("llvm.prefetch.p0", ir.VoidType(), [byte_pointer, int32, int32, int32]),
        )
    )

    def at(pointer: Any, row: int, width: Any, column: Any) -> Any:
        return builder.gep(pointer, [builder.add(builder.mul(width, width.type(row)), column)])

    sums = [
        [cgutils.alloca_once_value(builder, vector([0.0] * lanes)) for _ in range(2)] for _ in range(rows)
    ]
    with cgutils.for_range(builder, k) as loop:
        place = builder.gep(builder.bitcast(panel, words.as_pointer()), [loop.index])
        ahead = builder.gep(builder.bitcast(place, byte_pointer), [k.type(_PREFETCH_BYTES)])
        builder.call(prefetch, [ahead, int32(0), int32(3), int32(1)])
        pairs = builder.load(place, align=2)
        # A bfloat16 is the upper half of a float32.
        halves = builder.shl(pairs, words([16] * lanes)), builder.and_(pairs, words([-(2**16)] * lanes))
        for row, own in enumerate(sums):
            first = builder.insert_element(vector(None), builder.load(at(x, row, k, loop.index)), int32(0))
            spread = builder.shuffle_vector(first, first, words([0] * lanes))
            for half, total in zip(halves, own, strict=True):
                weights = builder.bitcast(half, vector)
                builder.store(builder.call(fma, [spread, weights, builder.load(total)]), total)
    for row, own in enumerate(sums):
        for half, total in enumerate(own):
            place = builder.bitcast(at(out, row, stride, k.type(half * lanes)), vector.as_pointer())
            builder.store(builder.load(total), place, align=4)


@intrinsic
def _tile(context: Any, x: Any, panel: Any, out: Any, rows: Any, k: Any, stride: Any, lanes: Any) -> Any:
    """Runs the loop for this many rows and lanes. The first three are addresses."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, ir.FloatType().as_pointer()) for address in args[:3]]
        rows, k, stride, lanes = args[3:]
        for width in (8, 16):
            with builder.if_then(builder.icmp_signed("==", lanes, lanes.type(width))):
                for count in range(1, _TILE_ROWS + 1):
                    with builder.if_then(builder.icmp_signed("==", rows, rows.type(count))):
                        _emit_tile(builder, count, width, *pointers, k, stride)  # type: ignore[call-arg]

    return types.void(*[types.int64] * 7), emit


@jit
def _multiply(x: np.ndarray, panels: np.ndarray, sums: np.ndarray, first: int, last: int) -> None:
    """One thread's panels, from `first` up to `last`."""
    (m, k), lanes, stride = x.shape, panels.shape[2], sums.shape[1]
    block = max(4, _BLOCK_BYTES // (4 * k * _TILE_ROWS)) * _TILE_ROWS
    for top in range(0, m, block):
        for panel in range(first, last):
            weights = np.int64(panels.ctypes.data) + panel * panels.strides[0]
            for row in range(top, min(m, top + block), _TILE_ROWS):
                inputs = np.int64(x.ctypes.data) + 4 * row * k
                outputs = np.int64(sums.ctypes.data) + 4 * (row * stride + 2 * lanes * panel)
                _tile(inputs, weights, outputs, min(_TILE_ROWS, m - row), k, stride, lanes)


@jit
def _finish(sums: np.ndarray, bias: np.ndarray, silu: bool, out: np.ndarray, accumulate: bool) -> None:
    """One row's epilogue."""
    for i in range(len(bias)):
        sums[i] += bias[i]
    if silu:
        ups = sums[len(out) :]
        for i in range(len(out)):
            sums[i] *= ups[i] / (np.float32(1) + exp(-sums[i]))
    for i in range(len(out)):
        out[i] = sums[i] + out[i] if accumulate else sums[i]


@kernel
def _linear(
    threads: int,
    x: np.ndarray,
    panels: np.ndarray,
    bias: np.ndarray,
    gains: np.ndarray,
    eps: float,
    silu: bool,
    out: np.ndarray,
    accumulate: bool,
) -> None:
    if len(gains):
        x = x.copy()
        for row in range(len(x)):
            normalise(x[row], gains, eps)
    count = len(panels)
    sums = np.empty((len(x), count * 2 * panels.shape[2]), np.float32)
    for thread in prange(threads):
        _multiply(x, panels, sums, count * thread // threads, count * (thread + 1) // threads)
    for row in range(len(x)):
        _finish(sums[row], bias, silu, out[row], accumulate)


def panel_linear(inputs: Tensor, weight: Panels, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    norm, activation, out, accumulate = epilogue
    if (activation and activation.name != "silu") or not (out is None or out.is_contiguous()):
        result = panel_linear(inputs, weight, bias, Epilogue(norm))
        return epilogue.store(activate_and_multiply(result, activation) if activation else result)
    out = inputs.new_empty(inputs.shape[0], weight.n // 2 if activation else weight.n) if out is None else out
    gains, eps = (floats(norm.weight), float(norm.eps)) if norm else (NOTHING, 0.0)
    x = inputs.contiguous().numpy()
    _linear(x, array(weight.values), floats(bias), gains, eps, bool(activation), out.numpy(), accumulate)
    return out
