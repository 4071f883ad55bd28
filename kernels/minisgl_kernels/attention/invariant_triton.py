from functools import partial

from minisgl_kernels.attention.prefill_triton import prefill_attention

invariant_prefill_attention = partial(prefill_attention, invariant=True)
