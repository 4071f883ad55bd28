"""What SGLang and vLLM call our flags, so that a command line written for them works here."""

from types import MappingProxyType

# By the field of `Config` that they set.
ALIASES = MappingProxyType(
    {
        "memory_ratio": ("--mem-fraction-static", "--gpu-memory-utilization"),
        "max_seq_len_override": ("--context-length", "--max-model-len"),
    }
)

# Switches without a meaning here, and why.
IGNORED = MappingProxyType(
    {
        "--enable-auto-tool-choice": "tool calls need no flag",
        "--disable-shared-experts-fusion": "a shared expert is never fused with the others",
    }
)

# Flags that are refused, and what to do instead. The nearest spelling would be a flag with another meaning.
COUNTERPARTS = MappingProxyType(
    {
        name: advice
        for advice, names in {
            "use --max-running-requests": ("--max-num-seqs",),
            "use --max-prefill-length": ("--chunked-prefill-size", "--max-num-batched-tokens"),
            "use --graph 0": ("--disable-cuda-graph", "--enforce-eager"),
            "use --cache naive": ("--disable-radix-cache", "--no-enable-prefix-caching"),
            "use --page-size": ("--block-size",),
            "use --executor": ("--distributed-executor-backend",),
            "use --executor ray": ("--nnodes", "--node-rank", "--dist-init-addr"),
            "give each request its seed": ("--seed", "--random-seed"),
            "leave it out: the number of proposals adapts": (
                "--speculative-num-draft-tokens",
                "--speculative-num-steps",
            ),
            "run several servers behind a router": ("--dp", "--dp-size", "--data-parallel-size"),
            "leave it out: --tp splits the experts too": ("--ep", "--ep-size", "--enable-expert-parallel"),
        }.items()
        for name in names
    }
)
