"""What vLLM's and SGLang's flags mean here, so that a command line written for them works."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from minisgl.flag_spec import Flag
from minisgl.flags.rules import (
    COUNT,
    JSON,
    WORDS,
    NoEffect,
    Refusal,
    Rule,
    Settings,
    always,
    by_value,
    computed,
    only,
    switch,
)
from minisgl.flags.speculative_config import speculative_config

_CHUNKED = NoEffect("long prompts are always split into chunks")
_OVERLAP = NoEffect("steps overlap unless MINISGL_DISABLE_OVERLAP_SCHEDULING=1")
_EXPERTS = NoEffect("--tp splits the experts too")
_KERNELS = NoEffect("minisgl chooses these kernels itself")
_NOT_COMPILED = NoEffect("torch.compile is not used")
_COLLECTIVES = NoEffect("collectives go through NCCL or Gloo")
_GRAMMARS = NoEffect("llguidance enforces all grammars")
_NO_TEXT = NoEffect("a request's text is never logged")
_LOG = NoEffect("see --log-level")
_ONE_MACHINE = "the ranks find each other by themselves"
_USE_RAY = "for several machines, start one server with --executor ray"
_NO_KV_TRANSFER = Refusal("KV stays in this server's own cache, and is never offloaded or sent")
_NO_PLUGINS = Refusal("minisgl loads no plugins")
_NO_CLIENT_CERTIFICATES = "minisgl doesn't check client certificates; let a proxy do that"


def _override(key: str, takes: Flag) -> Rule:
    return computed(takes, lambda value, ours: {"hf_overrides": ours.get("hf_overrides", {}) | {key: value}})


def _pages_of_tokens(tokens: int, ours: Settings) -> Settings:
    return {"num_pages": tokens // ours.get("page_size", 1)}


def _pages_of_blocks(blocks: int, ours: Settings) -> Settings:
    return {"num_pages": blocks, "page_size": ours.get("page_size", 16)}


def _prefill_limit(tokens: int, ours: Settings) -> Settings:
    return {"max_prefill_length": min(tokens, ours.get("max_prefill_length", tokens))}


def _draft_limit(tokens: int, ours: Settings) -> Settings:
    """SGLang counts the request's own token too."""
    most = max(0, tokens - 1)
    return {"speculative_num_steps": min(most, ours.get("speculative_num_steps", most))}


def _gpus_from(first: int, ours: Settings) -> Settings:
    ids = range(first, first + ours.get("tensor_parallel_size", 1))
    return {"gpu_ids": ",".join(map(str, ids))} if first else {}


# Names, with spaces between, and either the field of `Config` that they set or a rule.
_TABLE: Mapping[str, str | Rule] = {
    # Other names for our flags
    "-tp": "tensor_parallel_size",
    "-q": "quantization",
    "--mem-fraction-static --gpu-memory-utilization": "memory_ratio",
    "--context-length --max-model-len": "max_seq_len_override",
    "--max-num-seqs": "max_running_requests",
    "--max-queued-requests": "max_waiting_requests",
    "--chunked-prefill-size --max-num-batched-tokens": "max_prefill_length",
    "--block-size": "page_size",
    "--max-cudagraph-capture-size": "cuda_graph_max_bs",
    "--distributed-executor-backend": "executor",
    "--moe-runner-backend": "moe_backend",
    "--random-seed": "seed",
    "--enable-deterministic-inference": "deterministic",
    "--speculative-draft-model": "speculative_draft_model_path",
    "--speculative-algo": "speculative_algorithm",
    "--watchdog-timeout": "step_timeout",
    "--tokenizer-worker-num": "num_tokenizer",
    "--stream-output": "incremental_streaming_output",
    # Translated
    "--enforce-eager --disable-cuda-graph": switch({"cuda_graph_max_bs": 0}),
    "--enable-prefix-caching": switch(NoEffect("prefixes are reused by default"), {"cache_type": "naive"}),
    "--is-embedding": switch({"runner": "pooling"}),
    "--disable-radix-cache": switch({"cache_type": "naive"}),
    "--speculative-config -sc": Rule(JSON, speculative_config),
    "--rope-scaling": _override("rope_scaling", JSON),
    "--rope-theta": _override("rope_theta", Flag(float)),
    "--max-total-tokens": computed(COUNT, _pages_of_tokens),
    "--num-gpu-blocks-override": computed(COUNT, _pages_of_blocks),
    "--max-prefill-tokens": computed(COUNT, _prefill_limit),
    "--speculative-num-draft-tokens": computed(COUNT, _draft_limit),
    "--base-gpu-id": computed(COUNT, _gpus_from),
    "--generation-config": by_value(
        {"auto": {"sampling_defaults": "model"}, "vllm": {"sampling_defaults": "openai"}},
        Refusal("it takes auto or vllm; give other defaults with --override-generation-config"),
    ),
    # Without effect
    "--enable-auto-tool-choice": switch(NoEffect("tool calls need no flag")),
    "--enable-reasoning": switch(NoEffect("see --reasoning-parser")),
    "--enable-metrics": switch(NoEffect("/metrics is always served")),
    "--enable-prompt-tokens-details --enable-cache-report": switch(
        NoEffect("usage always has cached tokens")
    ),
    "--enable-request-id-headers": switch(NoEffect("replies always have X-Request-Id")),
    "--enable-sleep-mode --enable-memory-saver": switch(NoEffect("the engine can always sleep")),
    "--enable-chunked-prefill": switch(_CHUNKED, _CHUNKED),
    "--enable-mixed-chunk": switch(NoEffect("prompts and decoding always share steps")),
    "--async-scheduling --disable-overlap-schedule": switch(_OVERLAP, _OVERLAP),
    "--enable-expert-parallel -ep --enable-ep-moe": switch(_EXPERTS),
    "--ep --ep-size --expert-parallel-size": always(_EXPERTS, COUNT),
    "--enable-dp-attention": switch(NoEffect("there is one replica")),
    "--disable-shared-experts-fusion": switch(NoEffect("a shared expert is never fused with the others")),
    "--disable-custom-all-reduce --enable-p2p-check --enable-symm-mem": switch(_COLLECTIVES),
    "--all2all-backend --moe-a2a-backend": always(_COLLECTIVES),
    "--dist-init-addr --nccl-port --master-addr --master-port --dist-timeout": always(NoEffect(_ONE_MACHINE)),
    "--compilation-config -cc -O --torch-compile-max-bs": always(_NOT_COMPILED),
    "--enable-torch-compile -O0 -O1 -O2 -O3": switch(_NOT_COMPILED),
    "--sampling-backend --linear-backend --fp8-gemm-backend": always(_KERNELS),
    "--enable-flashinfer-autotune --enable-flashinfer-allreduce-fusion": switch(_KERNELS, _KERNELS),
    "--cuda-graph-bs --cudagraph-capture-sizes --max-seq-len-to-capture": always(
        NoEffect("see --graph"), WORDS
    ),
    "--guided-decoding-backend --grammar-backend": always(_GRAMMARS),
    "--speculative-eagle-topk": always(NoEffect("draft tokens form one chain, and no tree"), COUNT),
    "--swap-space": always(NoEffect("a preempted request is recomputed, not swapped")),
    "--schedule-conservativeness --num-scheduler-steps --num-continuous-decode-steps": always(
        NoEffect("the scheduler has no such setting")
    ),
    "--stream-interval": always(NoEffect("tokens are streamed as they come"), COUNT),
    "--api-server-count": always(NoEffect("one process serves HTTP; see --num-tokenizer"), COUNT),
    "--safetensors-load-strategy --model-loader-extra-config": always(NoEffect("there is one weight loader")),
    "--enable-multimodal": switch(NoEffect("a model that reads images is served with them")),
    "--mm-encoder-tp-mode": always(NoEffect("every rank has the whole vision tower")),
    "--mm-processor-cache-gb --mm-processor-cache-type": always(NoEffect("that cache has a fixed size")),
    "--skip-server-warmup": switch(NoEffect("the workers always warm up")),
    "--disable-log-requests --enable-log-requests --log-requests": switch(_NO_TEXT, _NO_TEXT),
    "--disable-log-stats --disable-uvicorn-access-log": switch(_LOG),
    "--uvicorn-log-level --log-level-http --decode-log-interval --max-log-len": always(_LOG),
    # Without effect at some values, and refused at the others
    "--data-parallel-size --dp-size --dp -dp": only(
        "1", "there is one replica", "it takes only 1; run several servers behind a router, or use --tp"
    ),
    "--pipeline-parallel-size --pp-size -pp --decode-context-parallel-size -dcp": only(
        "1", "only --tp splits the model", "it takes only 1; split the model with --tp"
    ),
    "--nnodes": only("1", _ONE_MACHINE, _USE_RAY),
    "--node-rank": only("0", _ONE_MACHINE, _USE_RAY),
    "--cpu-offload-gb": only(
        "0", "nothing is offloaded", "all weights stay on the device; see --quantization"
    ),
    "--schedule-policy --scheduling-policy": only(
        "fcfs lpm", "requests run in order of arrival", "requests run only in order of arrival"
    ),
    "--chat-template-content-format": only(
        "auto string", "templates get content as a string", "templates get content only as a string"
    ),
    "--model-impl": only(
        "auto vllm sglang", "minisgl has its own models", "minisgl runs only its own models"
    ),
    "--max-logprobs": only("20", "the limit is 20", "the limit is fixed at 20"),
    "--ssl-cert-reqs": only("0", "clients need no certificate", _NO_CLIENT_CERTIFICATES),
    "--allowed-methods --allowed-headers": only(
        '["*"] *', "an allowed origin may send any", "an allowed origin may send any method and header"
    ),
    # Refused
    "--kv-transfer-config --disaggregation-mode": always(_NO_KV_TRANSFER),
    "--enable-hierarchical-cache": switch(_NO_KV_TRANSFER),
    "--calculate-kv-scales": switch(Refusal("the FP8 cache's scales can't be calibrated here")),
    "--disable-sliding-window": switch(Refusal("set sliding_window to null with --hf-overrides")),
    "--allow-auto-truncate": switch(Refusal("a prompt beyond the context is refused, never cut")),
    "--skip-tokenizer-init": switch(Refusal("the tokenizer is always loaded; token ids are accepted anyway")),
    "--tool-parser-plugin --reasoning-parser-plugin --logits-processors --middleware": always(
        _NO_PLUGINS, WORDS
    ),
    "--hf-token": always(Refusal("set HF_TOKEN instead"), Flag(str, secret=True)),
    "--code-revision": always(Refusal("a tokenizer's code is of its own revision; see --tokenizer-revision")),
    "--speculative-draft-model-revision": always(Refusal("download that revision, and give its folder")),
    "--ssl-ca-certs": always(Refusal(_NO_CLIENT_CERTIFICATES)),
    "--allow-credentials": switch(Refusal("cookies are not used; send the key in a header")),
    "--disable-fastapi-docs": switch(Refusal("/openapi.json is always served; --api-key guards it")),
    "--uds --root-path": always(Refusal("minisgl serves from / on --host and --port; use a proxy")),
}
FOREIGN = MappingProxyType({name: meaning for names, meaning in _TABLE.items() for name in names.split()})

# By field: other servers' values, as `plain_spelling` gives them, and ours for them. None is the default.
_VALUES: Mapping[str, Mapping[str, Any]] = {
    "dtype": {"half fp16": "float16", "bf16": "bfloat16", "float fp32": "float32"},
    "task": {"embedding": "embed"},
    "max_seq_len_override": {"auto -1": None},
    "max_prefill_length": {"-1": _CHUNKED},
    "quantization": {
        "none unquant": None,
        "fbgemm-fp8": "fp8",
        "inc": "auto-round",
        "awq-marlin auto-awq": "awq",
        "gptq-marlin auto-gptq": "gptq",
        "modelopt-mixed": "modelopt",
        "petit-nvfp4": "modelopt_fp4",
    },
    "load_format": {"fastsafetensors runai-streamer instanttensor": "safetensors"},
    "tokenizer_mode": {"deepseek-v32": "auto"},
    "tool_call_parser": {
        "qwen3-xml": "qwen3_coder",
        "glm": "glm45",
        "openai": "gpt-oss",
        "deepseekv3": "deepseek_v3",
        "deepseekv31": "deepseek_v31",
        "deepseekv32": "deepseek_v32",
    },
    "reasoning_parser": {
        "minimax-m2": "minimax",
        "minimax-m2-append-think": "minimax-append-think",
        "qwen3-thinking": "qwen3",
        "glm47": "glm45",
        "openai-gptoss": "gpt-oss",
    },
    "attention_backend": {
        "flashinfer": "fi",
        "flash-attn fa3": "fa",
        "triton-attn": "triton",
        "trtllm-mha": "trtllm",
        "torch-native torch-sdpa": "torch",
    },
    "moe_backend": {
        "triton triton-kernel deep-gemm cutlass marlin flashinfer-cutlass flashinfer-trtllm": _KERNELS
    },
    "executor": {"mp uni": "local"},
    "speculative_algorithm": {
        "none": None,
        "ngram-gpu": "ngram",
        "standalone draft-model": "draft",
        "nextn eagle deepseek-mtp glm4-moe-mtp glm4-moe-lite-mtp qwen3-next-mtp qwen3-5-mtp": "mtp",
    },
    "log_level": {"warn": "warning", "trace": "debug"},
}
FOREIGN_VALUES = MappingProxyType(
    {
        (field, value): ours
        for field, rows in _VALUES.items()
        for values, ours in rows.items()
        for value in values.split()
    }
)
