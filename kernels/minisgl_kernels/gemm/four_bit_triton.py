"""GEMMs with a 4-bit weight."""

from minisgl_kernels.gemm.four_bit import four_bit_linear, invariant_four_bit_linear

__all__ = ["four_bit_linear", "invariant_four_bit_linear"]
