"""cuDNN for the start of a long prompt: on Hopper it is faster than our kernel, but it reads no pages."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

from minisgl.attention.backend import AttentionShape, Rows
from minisgl_kernels.attention.rows import PagedRows, kv_indices_of, read_kv

# cuDNN plans once for each length, so it gets only these, which the warm-up runs. Our kernel does the rest.
LENGTHS = range(3072, 8193, 1024)


class LongPrompts:
    @classmethod
    def find(cls, rows: Rows, shape: AttentionShape) -> "LongPrompts | None":
        """Plans a prefill that uses cuDNN, or returns None if no row is a long enough start of a prompt."""
        prefixes = [
            max((prefix for prefix in LENGTHS if prefix <= length), default=0) if length == end - start else 0
            for length, start, end in zip(rows.lengths, rows.starts, rows.starts[1:], strict=False)
        ]
        is_eligible = any(prefixes) and not rows.in_graph and not rows.window and rows.lookahead is None
        return cls(rows, prefixes, shape) if is_eligible and _suits_cudnn(shape) else None

    def __init__(self, rows: Rows, prefixes: list[int], shape: AttentionShape) -> None:
        """`prefixes` has the number of each row's first tokens that cuDNN takes."""
        table, slots, lengths, starts = rows.paged
        self.prefixes: list[tuple[slice, Tensor]] = []
        self.scale, self.kernels = shape.scale, shape.kernels
        self.rests: list[PagedRows] = []
        for row, prefix in enumerate(prefixes):
            if prefix:
                kv_indices = kv_indices_of(
                    table, slots[row : row + 1], torch.arange(prefix, device=table.device), rows.page_size
                )
                self.prefixes.append((slice(rows.starts[row], rows.starts[row] + prefix), kv_indices))
        # A row without its prefix is like one with a cached prefix, but leaves a gap. So it starts a new run.
        firsts = [row for row, prefix in enumerate(prefixes) if prefix or not row]
        for first, last in zip(firsts, [*firsts[1:], len(prefixes)], strict=True):
            if rows.starts[first] + prefixes[first] < rows.starts[last]:
                run_starts = starts[first : last + 1].clone()
                run_starts[:1] += prefixes[first]
                self.rests.append(PagedRows(table, slots[first:last], lengths[first:last], run_starts))

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, sinks: Tensor | None = None
    ) -> None:
        for rest in self.rests:
            self.kernels.prefill_attention(queries, keys, values, out, rest, scale=self.scale)
        for tokens, kv_indices in self.prefixes:
            gathered = (read_kv(cache, kv_indices, queries.dtype) for cache in (keys, values))
            q, k, v = (part.transpose(0, 1)[None] for part in (queries[tokens], *gathered))
            with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
                attended = F.scaled_dot_product_attention(
                    q, k, v, is_causal=True, scale=self.scale, enable_gqa=True
                )
            out[tokens] = attended[0].transpose(0, 1)


def _suits_cudnn(shape: AttentionShape) -> bool:
    if shape.sinks or shape.dtype == torch.float32 or shape.head_dim not in (64, 128, 256):
        return False
    is_hopper = torch.cuda.get_device_capability(shape.device)[0] == 9
    return is_hopper and (shape.head_dim < 256 or _cudnn_takes(shape))


def _cudnn_takes(shape: AttentionShape) -> bool:
    """Asks PyTorch, since which releases of it and of cuDNN take heads of 256 has changed more than once."""
    q, kv = (
        torch.empty(1, 64, heads, shape.head_dim, dtype=shape.dtype, device=shape.device).transpose(1, 2)
        for heads in (shape.heads, shape.kv_heads)
    )
    no_mask, no_dropout, is_causal, enable_gqa = None, 0.0, True, True
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return can_use_cudnn_attention(SDPAParams(q, kv, kv, no_mask, no_dropout, is_causal, enable_gqa))
