"""Runs a check from start to end, and prints its report."""

import torch

from minisgl.check.dequantised import quantised_matrices
from minisgl.check.reference import NoReference, Reference, run_reference
from minisgl.check.served import Served, run_served
from minisgl.check.verdict import Errors, choose_limits, measure, perplexity
from minisgl.check.workload import ON_CPU, ON_GPU
from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.checkpoint.formats.block_fp8 import BlockFp8
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.config import Config
from minisgl.core import StartupError
from minisgl.core.model_spec import Checkpoint, ModelSpec
from minisgl_kernels.card import card_of

AGREES, DISAGREES, NO_REFERENCE = 0, 1, 2


def run_check(config: Config) -> int:
    """Returns the exit status."""
    checkpoint, gpus = open_checkpoint(config), _local_gpus(config)
    if checkpoint.spec.pooling and not checkpoint.spec.pooling.generates:
        raise StartupError("check compares generated text, and this model gives vectors or scores")
    served = run_served(config, checkpoint.spec, ON_GPU if gpus else ON_CPU)
    _print_run(config, checkpoint.spec, served)
    sequences = [served.text, *served.replies]
    try:
        reference = run_reference(checkpoint, sequences, served.chosen_flags["dtype"], gpus)
    except NoReference as reason:
        print(f"Our perplexity on the text: {perplexity(torch.tensor(served.text.logprobs)):.3f}")
        print("Sample: {!r} goes on {!r}".format(*served.sample))
        print(f"NO REFERENCE, which is no pass. transformers can't run this checkpoint: {reason}")
        return NO_REFERENCE
    rounds_to_fp8 = _rounds_to_fp8(checkpoint, served.chosen_flags["device"], gpus)
    faults = _compare(config, checkpoint.spec, served, reference, rounds_to_fp8)
    passed = "PASS: agrees with transformers" + (
        ", on weights that we dequantised" if reference.unread_format else ""
    )
    print(f"FAIL: beyond the limit: {'; '.join(faults)}" if faults else passed)
    return DISAGREES if faults else AGREES


def _local_gpus(config: Config) -> list[int]:
    """The GPUs of this machine that the flags let us use."""
    if config.device == "cpu" or not torch.cuda.is_available():
        return []
    return list(range(torch.cuda.device_count())) if config.executor == "ray" else sorted(set(config.gpus))


def _print_run(config: Config, spec: ModelSpec, served: Served) -> None:
    flags = served.chosen_flags
    weights = spec.quantisation.method if spec.quantisation else flags["dtype"]
    cache = flags["dtype"] if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
    graphs = f"CUDA graphs up to {rows} rows" if (rows := flags["cuda_graph_max_bs"]) else "no CUDA graphs"
    print(
        f"Model:     {config.model_path}\n"
        f"Served:    {flags['dtype']} on {flags['device']}, {config.tensor_parallel_size} rank(s), "
        f"{weights} weights, {cache} KV, attention {flags['attention_backend']}, {graphs}\n"
        f"Text:      {len(served.text.tokens)} tokens in {served.num_chunks} chunks\n"
        f"Replies:   {len(served.replies)} behind a prefix of {served.prefix_tokens} tokens; "
        f"{served.cached_tokens or 'no'} tokens came from the prefix cache",
        flush=True,
    )


def _compare(
    config: Config, spec: ModelSpec, served: Served, reference: Reference, rounds_to_fp8: bool
) -> list[str]:
    """Print the table, and return the measures that are beyond their limits."""
    dtype = served.chosen_flags["dtype"]
    exact, own = reference.scores, reference.own
    ours = torch.tensor([logprob for one in (served.text, *served.replies) for logprob in one.logprobs])
    note = "" if reference.dtype == "float32" else ", since float32 does not fit in memory"
    print(f"Reference: transformers in {reference.dtype}{note}")
    if reference.unread_format:
        print(
            f"Weights:   dequantised by minisgl for transformers, since {reference.unread_format}\n"
            "           This checks the kernels and the engine, but not our reading of the format"
        )
    print()
    _print_row("", "mean error", "worst error", "same best", "or tied", "perplexity")
    faults, count = [], len(served.text.logprobs)
    for part, rows in (("text", slice(count)), ("replies", slice(count, None))):
        errors = measure(ours, exact, 0, rows)
        own_errors = measure(own.logprobs, exact, 1, rows) if own else None
        limits = choose_limits(config, spec, dtype, rounds_to_fp8, own_errors)
        _print_row(f"{part.capitalize()}, {len(ours[rows])} tokens scored")
        _print_errors("  minisgl", errors, limits.mean, ours[rows])
        if own and own_errors:
            _print_errors(f"  transformers, {dtype}", own_errors, limits.mean, own.logprobs[rows])
        _print_row("  reference", "", "", "", "", f"{perplexity(exact.logprobs[rows]):.3f}")
        _print_row("  limit", f"{limits.mean:.5f}", f"{limits.worst:.4f}", "", f"{limits.agreement:.1%}")
        faults += [f"{name} of the {part}" for name in limits.exceeded_by(errors)]
    print()
    return faults


def _rounds_to_fp8(checkpoint: Checkpoint, device: str, gpus: list[int]) -> bool:
    """Whether we round to FP8 what the reference does not: the weights as they load, or a GEMM's inputs."""
    quantisation = checkpoint.spec.quantisation
    if not quantisation or quantisation.on_load:
        return bool(quantisation)
    if device == "cpu" or (gpus and not card_of(torch.device("cuda", gpus[0])).has_fp8):
        return False
    formats = quantised_matrices(WeightFiles(checkpoint)).values()
    return any(isinstance(format, BlockFp8) for format in formats)


def _print_errors(label: str, errors: Errors, tie: float, logprobs: torch.Tensor) -> None:
    shares = f"{errors.same_best:.1%}", f"{errors.agreement(tie):.1%}"
    _print_row(label, f"{errors.mean:.5f}", f"{errors.worst:.4f}", *shares, f"{perplexity(logprobs):.3f}")


def _print_row(label: str, *cells: str) -> None:
    print(f"{label:<26}{''.join(f' {cell:>11}' for cell in cells)}".rstrip())
