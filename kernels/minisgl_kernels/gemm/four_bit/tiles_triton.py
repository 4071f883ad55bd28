"""Reads a tile of a 4-bit weight and widens it in registers, two weights to an instruction.

Two things keep a GEMM on these tiles fast. Every step is an elementwise function or a view of what was
loaded, so Triton loads in the tensor cores' layout and widens there; an `arange` among the values would send
the wide tile through shared memory. And scales are read as 32-bit words, since it pipelines no smaller load.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from minisgl_kernels.gemm.four_bit import linear as four_bit
from minisgl_kernels.pdl_triton import prefetch

CHUNK = tl.constexpr(four_bit.CHUNK)
_SCALE_CHUNK = tl.constexpr(four_bit.SCALE_CHUNK)


def layout_of(matrix: four_bit.FourBit) -> tuple[int, str, int, bool]:
    """Return the constants K, KIND, GROUP and HAS_ZEROS that the functions here take."""
    return matrix.k, matrix.kind.value, matrix.group, matrix.has_zeros


@triton.jit
def read_weights(
    codes: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    K: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Return the weights [len(rows), BLOCK_K] from `first` on, which still lack `apply_factors`.

    `first` is a multiple of BLOCK_K, and that of 128. Past K the weights are finite, so mask the inputs.
    """
    tl.static_assert(BLOCK_K >= _SCALE_CHUNK)
    words = read_row_parts(codes, rows, first // BLOCK_K, triton.cdiv(K, CHUNK) * CHUNK // 4, BLOCK_K // 4)
    scale, zero = read_scales(table, rows, first, K, GROUP, HAS_ZEROS, BLOCK_K)
    half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    values = _widen(words, KIND == "int4", half)
    # An e2m1's bits, read as a 16-bit float, are this many times too small.
    SHORT: tl.constexpr = 2.0**126 if dtype == tl.bfloat16 else 2.0**14
    if KIND == "int4":
        offset: tl.constexpr = -128.0 if dtype == tl.bfloat16 else -1024.0
        values = _fma(values, 1.0, _repeat((offset - zero.to(tl.float32)).to(half), GROUP))
    elif KIND == "mxfp4":
        values = _fma(values, SHORT, 0.0)
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True).to(dtype)
    else:
        # An e4m3's bits in a float16 are 256 times too small, which keeps the product in range and exact.
        bits = (scale.to(tl.int16) << 7) & ~0x4000
        scale = (bits.to(tl.float16, bitcast=True).to(tl.float32) * SHORT).to(dtype)
    if dtype == tl.float32:
        weights = values.to(dtype) * _repeat(scale.to(dtype), GROUP)
    elif scale.dtype == dtype:
        weights = _fma(values, _repeat(scale, GROUP), 0.0)
    else:
        # In two parts, or all of a group's weights would share the scale's rounding error.
        high = scale.to(tl.float32).to(dtype)
        low = (scale.to(tl.float32) - high.to(tl.float32)).to(dtype)
        weights = _fma(values, _repeat(high, GROUP), _fma(values, _repeat(low, GROUP), 0.0))
    return weights


@triton.jit
def add_product(weights: tl.tensor, inputs: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Return acc + weights @ inputs, for a tile from `read_weights`, and wait until that is computed.

    On Hopper, Triton 3.6 would leave the wgmma running while the next tile is widened into the registers that
    it still reads. Any use of the sum inside the loop makes it wait.
    """
    acc = tl.dot(weights, inputs, acc, input_precision="ieee")
    if cuda_capability_geq(9, 0):
        acc = tl.inline_asm_elementwise("mov.f32 $0, $1;", "=f,f", [acc], tl.float32, is_pure=True, pack=1)
    return acc


@triton.jit
def apply_factors(sums: tl.tensor, factors: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Finish float32 weights from `read_weights`, or sums of their products. `rows` broadcasts to them."""
    if factors is not None:
        sums *= tl.load(factors + rows) * 256.0
    return sums


@triton.jit
def prefetch_weights(
    codes: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """Start loading about COUNT weights of each row into L2, from `first` on, with their scales."""
    _prefetch_row_parts(codes, rows, first // 4, triton.cdiv(K, CHUNK) * CHUNK // 4, COUNT // 4)
    PER_CHUNK: tl.constexpr = table_width(_SCALE_CHUNK, GROUP, HAS_ZEROS)
    WIDTH: tl.constexpr = table_width(K, GROUP, HAS_ZEROS)
    _prefetch_row_parts(
        table, rows, first // _SCALE_CHUNK * PER_CHUNK, WIDTH, table_width(COUNT, GROUP, HAS_ZEROS)
    )


@triton.jit
def _prefetch_row_parts(
    matrix: tl.tensor, rows: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr
) -> None:
    LINE: tl.constexpr = 1024 // matrix.dtype.element_ty.primitive_bitwidth
    columns = first + tl.arange(0, triton.next_power_of_2(triton.cdiv(COUNT, LINE))) * LINE
    prefetch(matrix + rows[:, None].to(tl.int64) * WIDTH + tl.minimum(columns, WIDTH - 1)[None, :])


@triton.constexpr_function
def table_width(k: int, group: int, has_zeros: bool) -> int:
    """Count the numbers in a row of `FourBit.table`."""
    return triton.cdiv(k, four_bit.SCALE_CHUNK) * four_bit.SCALE_CHUNK // group * (2 if has_zeros else 1)


@triton.jit
def read_scales(
    table: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return scales and zeros [len(rows), BLOCK_K / GROUP], as stored."""
    dtype: tl.constexpr = table.dtype.element_ty
    PER_WORD: tl.constexpr = 32 // dtype.primitive_bitwidth
    COUNT: tl.constexpr = table_width(BLOCK_K, GROUP, HAS_ZEROS)
    WIDTH: tl.constexpr = table_width(K, GROUP, HAS_ZEROS) // PER_WORD
    words = read_row_parts(
        table.to(tl.pointer_type(tl.int32)), rows, first // BLOCK_K, WIDTH, COUNT // PER_WORD
    )
    if PER_WORD == 4:
        numbers = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)).to(tl.int8)
    elif PER_WORD == 2:
        numbers = tl.join(words, words >> 16).to(tl.int16)
    else:
        numbers = words
    numbers = numbers.to(dtype, bitcast=True)
    if HAS_ZEROS:
        scale, zero = tl.split(tl.reshape(numbers, (rows.shape[0], COUNT // 2, 2)))
    else:
        scale, zero = (
            tl.reshape(numbers, (rows.shape[0], COUNT)),
            tl.full((rows.shape[0], COUNT), 8, tl.int32),
        )
    return scale, zero


@triton.jit
def read_row_parts(
    matrix: tl.tensor, rows: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Read one block of columns of some rows of a matrix, with zeros past its width."""
    columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    at = matrix + columns + rows[:, None].to(tl.int64) * WIDTH
    return tl.load(at) if WIDTH // BLOCK * BLOCK == WIDTH else tl.load(at, columns < WIDTH, other=0)


@triton.jit
def _widen(words: tl.tensor, INTEGERS: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Turn words [rows, W] into floats [rows, 4W], in the order of K."""
    planes = tl.join(
        tl.join(_plane(words, 0, INTEGERS, dtype), _plane(words, 2, INTEGERS, dtype)),
        tl.join(_plane(words, 1, INTEGERS, dtype), _plane(words, 3, INTEGERS, dtype)),
    )
    chunks = tl.reshape(planes, (words.shape[0], words.shape[1] * 4 // CHUNK, CHUNK // 4, 4))
    return tl.reshape(tl.permute(chunks, (0, 1, 3, 2)), (words.shape[0], words.shape[1] * 4))


@triton.constexpr_function
def plane_assembly(plane: int, integers: bool, bfloat: bool) -> str:
    """Write the PTX that does what `_plane` does to both halves of a register."""
    if integers:
        exponents = 0x43004300 if bfloat else 0x64006400
        steps = f"shr.b32 a, $1, {4 * plane}; lop3.b32 $0, a, 0x000f000f, {exponents:#x}, 0xea;"
    else:
        place = 6 if bfloat else 9
        steps = (
            f"shl.b32 a, $1, {12 - 4 * plane}; and.b32 a, a, 0x80008000; "
            f"{'shl' if place > 4 * plane else 'shr'}.b32 b, $1, {abs(place - 4 * plane)}; "
            f"lop3.b32 $0, b, {0x00070007 << place:#x}, a, 0xea;"
        )
    return "{ .reg .b32 a, b; " + steps + " }"


@triton.jit
def _plane(words: tl.tensor, PLANE: tl.constexpr, INTEGERS: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Move one nibble of each word into a 16-bit float.

    An integer becomes the mantissa of 128 in bfloat16, or of 1024. An e2m1 keeps its fields.
    """
    BFLOAT: tl.constexpr = dtype == tl.bfloat16
    if cuda_capability_geq(8, 0):
        floats = tl.inline_asm_elementwise(
            plane_assembly(PLANE, INTEGERS, BFLOAT),
            "=r,r",
            [words],
            tl.bfloat16 if BFLOAT else tl.float16,
            is_pure=True,
            pack=2,
        )
    else:  # the interpreter runs no assembly
        code = (words.to(tl.int32) >> 4 * PLANE) & 15
        if INTEGERS:
            bits = code | (0x4300 if BFLOAT else 0x6400)
        else:
            bits = (code & 8) << 12 | (code & 7) << (6 if BFLOAT else 9)
        floats = bits.to(tl.int16).to(dtype, bitcast=True)
    return floats


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Compute a x b + c on pairs of 16-bit floats, subnormal ones too. `b` and `c` may be constants."""
    b, c = _like(b, a), _like(c, a)
    if cuda_capability_geq(8, 0):
        PAIR: tl.constexpr = "bf16x2" if a.dtype == tl.bfloat16 else "f16x2"
        result = tl.inline_asm_elementwise(
            f"fma.rn.{PAIR} $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], a.dtype, is_pure=True, pack=2
        )
    else:
        result = (a.to(tl.float32) * b.to(tl.float32) + c.to(tl.float32)).to(a.dtype)
    return result


@triton.jit
def _like(value: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return value if isinstance(value, tl.tensor) else tl.full(tile.shape, value, tile.dtype)


@triton.jit
def _repeat(tile: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Repeat each column."""
    wide = tl.broadcast_to(tile[:, :, None], (tile.shape[0], tile.shape[1], TIMES))
    return tl.reshape(wide, (tile.shape[0], tile.shape[1] * TIMES))
