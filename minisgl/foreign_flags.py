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
