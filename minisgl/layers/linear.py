"""Linear layers under tensor parallelism. A column-parallel, row-parallel pair needs one all-reduce."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from minisgl.layers.norm import Normed
from minisgl.layers.weight_format import Piece
from minisgl.layers.weights import Matrix, Runtime, Weight
from minisgl_kernels.elementwise.activation import Activation
from minisgl_kernels.elementwise.norm import Norm
from minisgl_kernels.gemm.epilogue import Epilogue


class Linear(nn.Module):
    """A weight in any format, its bias, and the GEMM that the format chose."""

    def __init__(self, weight: Matrix | Weight, bias: Weight | None, runtime: Runtime) -> None:
        super().__init__()
        self.weight, self.bias, self.gemm = weight, bias, weight.format.gemm(runtime.kernels)

    def multiply(self, inputs: Tensor, epilogue: Epilogue) -> Tensor:
        """Turn [tokens, K] into [tokens, N]."""
        return self.gemm(inputs, self.weight.tensors, self.bias, epilogue)


class ReplicatedLinear(Linear):
    """Every rank holds the whole weight, and computes all the outputs."""

    def __init__(
        self, name: str, in_size: int, out_size: int, runtime: Runtime, quantisable: bool = True
    ) -> None:
        piece = Piece(f"{name}.weight", (out_size, in_size))
        super().__init__(runtime.matrix(piece, quantisable=quantisable), None, runtime)

    def forward(self, inputs: Tensor, norm: Norm | None = None) -> Tensor:
        return self.multiply(inputs, Epilogue(norm))


class OutputRows(NamedTuple):
    """A range of the `size` outputs of one of the checkpoint's projections."""

    name: str
    size: int
    rows: range

    def piece(self, in_size: int) -> Piece:
        return Piece(f"{self.name}.weight", (self.size, in_size), self.rows)


class FusedLinear(Linear):
    """Any rows of any projections of one input, in one GEMM. The outputs come in the order of `parts`."""

    def __init__(
        self,
        parts: Sequence[OutputRows],
        in_size: int,
        bias: bool,
        runtime: Runtime,
        quantisable: bool = True,
    ) -> None:
        matrix = runtime.matrix(*(part.piece(in_size) for part in parts), quantisable=quantisable)
        biases = [Piece(f"{name}.bias", (size,), rows) for name, size, rows in parts]
        super().__init__(matrix, runtime.weight(*biases) if bias else None, runtime)

    def forward(self, inputs: Normed | Tensor, activation: Activation | None = None) -> Tensor:
        hidden, norm = inputs if isinstance(inputs, Normed) else (inputs, None)
        return self.multiply(hidden, Epilogue(norm, activation))


class ColumnParallelLinear(FusedLinear):
    """Whole projections of one input, such as gate and up, in one GEMM. Each rank has a shard of N."""

    def __init__(
        self, heads: dict[str, int], head_size: int, in_size: int, bias: bool, runtime: Runtime
    ) -> None:
        """`heads` gives each projection's name and its number of heads. A shard never splits a head."""
        parts = [
            OutputRows(name, n * head_size, runtime.group.shard(n, head_size)) for name, n in heads.items()
        ]
        super().__init__(parts, in_size, bias, runtime)


class RowParallelLinear(Linear):
    """Each rank has a shard of K, and an all-reduce adds their results to the residual."""

    def __init__(self, name: str, in_size: int, out_size: int, bias: bool, runtime: Runtime) -> None:
        group = runtime.group
        super().__init__(
            runtime.matrix(Piece(f"{name}.weight", (out_size, in_size), group.shard(in_size), 1)),
            runtime.weight(Piece(f"{name}.bias", (out_size,))) if bias and not group.rank else None,
            runtime,
        )
        self.group = group

    def forward(self, inputs: Tensor, residual: Tensor | None) -> Tensor:
        return self.group.all_reduce(self.partial_sum(inputs, residual))

    def partial_sum(self, inputs: Tensor, residual: Tensor | None) -> Tensor:
        """Write this rank's result into any `residual`. Only rank 0 adds to it, so that it counts once."""
        accumulate = residual is not None and not self.group.rank
        return self.multiply(inputs, Epilogue(out=residual, accumulate=accumulate))
