from minisgl_kernels.recurrent.gated_delta import (
    gated_delta_decode,
    gated_delta_prefill,
    invariant_gated_delta,
)

__all__ = ["gated_delta_decode", "gated_delta_prefill", "invariant_gated_delta"]
