"""The GEMM with a weight in FP8, with a scale for each block or for each output channel."""

from torch import Tensor

from minisgl_kernels.gemm.epilogue import Epilogue, unfused
from minisgl_kernels.gemm.invariant import invariant_unfused
from minisgl_kernels.gemm.quantised import Quantised, dequantised_gemm


def fp8_linear(inputs: Tensor, weight: Quantised, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    """`linear` for an FP8 weight. Given more than one row, the Triton twin rounds the inputs to FP8 too."""
    return unfused(dequantised_gemm, inputs, weight, bias, epilogue)


def invariant_fp8_linear(
    inputs: Tensor, weight: Quantised, bias: Tensor | None, epilogue: Epilogue
) -> Tensor:
    """The batch-invariant form of `fp8_linear`. The Triton twin rounds a single row to FP8 as well."""
    return invariant_unfused(dequantised_gemm, inputs, weight, bias, epilogue)
