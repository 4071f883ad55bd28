"""Chooses, once at the start, between each kernel's PyTorch reference and its Triton or Numba twin."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor

from minisgl_kernels.attention.contiguous import contiguous_attention
from minisgl_kernels.attention.decode import Schedule, decode_attention, schedule_decode
from minisgl_kernels.attention.invariant import invariant_prefill_attention
from minisgl_kernels.attention.prefill import prefill_attention
from minisgl_kernels.attention.rows import gather_inputs
from minisgl_kernels.elementwise.activation import activate_and_multiply, invariant_activate_and_multiply
from minisgl_kernels.elementwise.gate import multiply_by_sigmoid
from minisgl_kernels.elementwise.gelu_gate import gelu_gate
from minisgl_kernels.elementwise.norm import add_normed, rms_norm
from minisgl_kernels.elementwise.rope import mean_squares, rope_table, rotate_and_cache
from minisgl_kernels.elementwise.soft_cap import soft_cap
from minisgl_kernels.gemm.epilogue import Gemm, unfused
from minisgl_kernels.gemm.four_bit.linear import four_bit_linear, invariant_four_bit_linear
from minisgl_kernels.gemm.fp8.linear import fp8_linear, invariant_fp8_linear
from minisgl_kernels.gemm.invariant import invariant_linear, invariant_unfused
from minisgl_kernels.gemm.linear import linear
from minisgl_kernels.gemm.lora import add_lora, invariant_add_lora
from minisgl_kernels.gemm.panels import panel_linear
from minisgl_kernels.latent.absorbed import KVSplits, absorbed_attention, split_latent_rows
from minisgl_kernels.latent.expanded import expanded_attention
from minisgl_kernels.latent.indexer import choose_keys
from minisgl_kernels.latent.sparse import latent_attention, rotate_pairs
from minisgl_kernels.moe.experts import invariant_run_experts, run_experts
from minisgl_kernels.moe.routing import route
from minisgl_kernels.recurrent.gated_delta import (
    gated_delta_decode,
    gated_delta_prefill,
    invariant_gated_delta,
)
from minisgl_kernels.sampling.cutoffs import find_cutoffs
from minisgl_kernels.sampling.log_softmax import log_softmax
from minisgl_kernels.sampling.masks import apply_masks
from minisgl_kernels.sampling.sampling import apply_penalties, sample
from minisgl_kernels.sampling.verify import verify_draft_tokens

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


class Kernels(NamedTuple):
    """One implementation of each operation. Whoever calls it need not know which."""

    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    add_normed: Callable[..., Tensor]
    gelu_gate: Callable[[Tensor, Tensor], Tensor]
    soft_cap: Callable[[Tensor, float], None]
    activate_and_multiply: Callable[..., Tensor]
    linear: Gemm
    panel_linear: Gemm
    fp8_linear: Gemm
    four_bit_linear: Gemm
    unfused: Callable[..., Tensor]  # with a `BareGemm` as its first argument, it is a `Gemm`
    add_lora: Callable[..., None]

    route: Callable[..., tuple[Tensor, Tensor]]
    run_experts: Callable[..., None]
    fused_moe: bool  # the experts never wait for the host, so a CUDA graph can capture them

    gather_inputs: Callable[..., tuple[Tensor, Tensor, Tensor]]
    rope_table: Callable[..., Tensor]
    mean_squares: Callable[..., Tensor]
    rotate_and_cache: Callable[..., Tensor]
    prefill_attention: Callable[..., None]
    contiguous_attention: Callable[..., None]
    schedule_decode: Callable[..., Schedule]
    decode_attention: Callable[..., None]
    multiply_by_sigmoid: Callable[[Tensor, Tensor], None]

    rotate_pairs: Callable[..., None]
    choose_keys: Callable[..., Tensor]
    latent_attention: Callable[..., Tensor]
    split_latent_rows: Callable[..., KVSplits]
    absorbed_attention: Callable[..., None]
    expanded_attention: Callable[..., None]

    gated_delta_decode: Callable[..., None]
    gated_delta_prefill: Callable[..., None]

    apply_penalties: Callable[..., None]
    apply_masks: Callable[..., None]
    find_cutoffs: Callable[..., Tensor]
    sample: Callable[..., None]
    verify_draft_tokens: Callable[..., Tensor]
    log_softmax: Callable[[Tensor], Tensor]

    decodes_on_cpu: bool = False  # `decode_attention` is Numba's


def choose_kernels(triton: bool = False, fused_moe: bool = False, invariant: bool = False) -> Kernels:
    """Choose Triton's kernels or PyTorch's, for the experts and for all else, batch-invariant or not.

    A kernel without an invariant form works row by row, or is not used in deterministic mode.
    """
    twin, experts = (triton_twin if wanted else _reference for wanted in (triton, fused_moe))
    return Kernels(
        rms_norm=twin(rms_norm),
        add_normed=twin(add_normed),
        gelu_gate=twin(gelu_gate),
        soft_cap=twin(soft_cap),
        activate_and_multiply=invariant_activate_and_multiply
        if invariant and not triton
        else twin(activate_and_multiply),
        linear=twin(invariant_linear if invariant else linear),
        panel_linear=panel_linear,
        fp8_linear=twin(invariant_fp8_linear if invariant else fp8_linear),
        four_bit_linear=twin(invariant_four_bit_linear if invariant else four_bit_linear),
        unfused=invariant_unfused if invariant else unfused,
        add_lora=twin(invariant_add_lora) if invariant else twin(add_lora),
        route=experts(route),
        run_experts=experts(invariant_run_experts if invariant else run_experts),
        fused_moe=fused_moe,
        gather_inputs=twin(gather_inputs),
        rope_table=twin(rope_table),
        mean_squares=twin(mean_squares),
        rotate_and_cache=twin(rotate_and_cache),
        prefill_attention=twin(invariant_prefill_attention if invariant else prefill_attention),
        contiguous_attention=twin(contiguous_attention),
        schedule_decode=twin(schedule_decode),
        decode_attention=twin(decode_attention),
        multiply_by_sigmoid=twin(multiply_by_sigmoid),
        rotate_pairs=twin(rotate_pairs),
        choose_keys=twin(choose_keys),
        latent_attention=twin(latent_attention),
        split_latent_rows=twin(split_latent_rows),
        absorbed_attention=twin(absorbed_attention),
        expanded_attention=twin(expanded_attention),
        gated_delta_decode=twin(invariant_gated_delta if invariant else gated_delta_decode),
        gated_delta_prefill=twin(invariant_gated_delta if invariant else gated_delta_prefill),
        apply_penalties=twin(apply_penalties),
        apply_masks=twin(apply_masks),
        find_cutoffs=twin(find_cutoffs),
        sample=twin(sample),
        verify_draft_tokens=twin(verify_draft_tokens),
        log_softmax=twin(log_softmax),
    )


def with_numba(kernels: Kernels, with_cache: bool) -> Kernels:
    """Swap in a CPU's compiled kernels. `with_cache` adds those for a float32 or bfloat16 KV cache."""
    kernels = kernels._replace(
        panel_linear=numba_twin(panel_linear),
        gather_inputs=numba_twin(gather_inputs),
        sample=numba_twin(sample),
    )
    if not with_cache:
        return kernels
    return kernels._replace(
        rotate_and_cache=numba_twin(rotate_and_cache),
        decode_attention=numba_twin(decode_attention),
        decodes_on_cpu=True,
    )


def triton_twin(kernel: Kernel) -> Kernel:
    return _twin(kernel, "triton")


def numba_twin(kernel: Kernel) -> Kernel:
    return _twin(kernel, "numba")


def _twin(kernel: Kernel, library: str) -> Kernel:
    """Return a PyTorch reference's twin: the function of the same name in `<module>_<library>.py`.

    It is imported only now, because a CPU build of torch comes without Triton, and a GPU needs no Numba.
    """
    return cast(Kernel, getattr(importlib.import_module(f"{kernel.__module__}_{library}"), kernel.__name__))


def _reference(kernel: Kernel) -> Kernel:
    return kernel
