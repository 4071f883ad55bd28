import triton
import triton.language as tl


@triton.jit
def as_ordered_ints(values: tl.tensor) -> tl.tensor:
    """int32 in the order of these float32. Zero's two signs differ."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
