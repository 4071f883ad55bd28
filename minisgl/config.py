"""Every flag: one table that the command line, `LLM` and the checks all read."""

import dataclasses
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from minisgl.core import StartupError
from minisgl.flag_spec import Flag

ATTENTION_BACKENDS = ("auto", "triton", "fa", "fi", "trtllm", "torch")
TOOL_CALL_PARSERS = (
    "hermes",
    "qwen",
    "qwen25",
    "qwen3_coder",
    "minimax-m2",
    "glm45",
    "glm47",
    "mistral",
    "llama3_json",
    "llama3",
    "gemma4",
    "deepseek_v3",
    "deepseek_v31",
    "deepseek_v32",
    "kimi_k2",
)
REASONING_PARSERS = (
    "qwen3",
    "glm45",
    "minimax",
    "deepseek-r1",
    "minimax-append-think",
    "mistral",
    "gemma4",
    "deepseek_v3",
    "kimi_k2",
)
HARMONY_PARSER = "gpt-oss"  # reads both calls and reasoning
_MAX_IMAGES = 100


def _flag(default: Any, kind: type, group: str, help: str, *aliases: str, **limits: Any) -> Any:
    return dataclasses.field(default=default, metadata={"flag": Flag(kind, group, help, aliases, **limits)})


@dataclass(frozen=True)
class Config:
    """None stands for a default that depends on the model or the device."""

    model_path: str = _flag(dataclasses.MISSING, str, "model", "a local folder or a hub id", "--model")
    dtype: str = _flag(
        "auto", str, "model", "of weights and KV", choices=("auto", "float16", "bfloat16", "float32")
    )
    model_source: str = _flag(
        "huggingface", str, "model", "the hub that an id names", choices=("huggingface", "modelscope")
    )
    revision: str | None = _flag(None, str, "model", "a branch, tag or commit on the hub")
    download_dir: str | None = _flag(None, str, "model", "the cache for downloads (default: the hub's own)")
    hf_overrides: dict[str, Any] | None = _flag(
        None, dict, "model", "changes to config.json", "--json-model-override-args"
    )
    tokenizer: str | None = _flag(
        None, str, "model", "a folder or a hub id (default: the model's)", "--tokenizer-path"
    )
    tokenizer_revision: str | None = _flag(None, str, "model", "as --revision, for the tokenizer")
    runner: str = _flag(
        "auto", str, "model", "pooling serves vectors or scores", choices=("auto", "generate", "pooling")
    )
    task: str = _flag(
        "auto", str, "model", "what the model is served for", choices=("auto", "generate", "embed", "score")
    )
    dummy_weight: bool = _flag(False, bool, "model", "use random weights, and fetch no weight file")
    max_seq_len_override: int | None = _flag(
        None, int, "model", "context length (default: the model's)", low=2
    )
    quantization: str | None = _flag(
        None,
        str,
        "model",
        "the checkpoint's by default; fp8 also quantises as it loads",
        choices=(
            *("fp8", "w4afp8", "w8a8_fp8", "awq", "gptq", "moe_wna16", "compressed-tensors", "mxfp4"),
            *("modelopt", "modelopt_fp4", "modelopt_fp8", "auto-round"),
        ),
    )
    config_format: str = _flag(
        "auto", str, "model", "config.json or params.json", choices=("auto", "hf", "mistral")
    )
    load_format: str = _flag(
        "auto", str, "model", "which weight files", choices=("auto", "hf", "safetensors", "mistral", "dummy")
    )
    tokenizer_mode: str = _flag(
        "auto", str, "model", "transformers' files or tekken.json", choices=("auto", "hf", "mistral")
    )
    trust_remote_code: bool = _flag(False, bool, "model", "let the tokenizer run the checkpoint's own code")
    chat_template: str | None = _flag(
        None, str, "model", "a Jinja file or string (default: the checkpoint's)"
    )
    default_chat_template_kwargs: dict[str, Any] | None = _flag(
        None, dict, "model", "the template's variables, unless a request sets them"
    )
    plain_user_text: bool = _flag(
        False, bool, "model", "encode control tokens typed in user and tool messages as ordinary text"
    )
    tool_call_parser: str = _flag(
        "auto",
        str,
        "model",
        "how the model writes tool calls",
        choices=("auto", "none", *TOOL_CALL_PARSERS, HARMONY_PARSER),
    )
    reasoning_parser: str = _flag(
        "auto",
        str,
        "model",
        "how it marks reasoning",
        choices=("auto", "none", *REASONING_PARSERS, HARMONY_PARSER),
    )

    language_model_only: bool = _flag(False, bool, "images", "leave out the vision tower, and refuse images")
    limit_mm_per_prompt: dict[str, Any] | None = _flag(
        None, dict, "images", f'most images in a prompt (default: {{"image": {_MAX_IMAGES}}})'
    )
    mm_processor_kwargs: dict[str, Any] | None = _flag(
        None, dict, "images", "changes to the image processor's settings, such as max_pixels"
    )
    allowed_media_domains: str | tuple[str, ...] | None = _flag(
        None, tuple, "images", "hosts that image URLs may name; * is any with a public address"
    )
    allowed_local_media_path: str | None = _flag(
        None, str, "images", "a folder that file: URLs may read from"
    )

    device: str = _flag("auto", str, "device", "where the model runs", choices=("auto", "cuda", "cpu"))
    attention_backend: str = _flag(
        "auto",
        str,
        "device",
        "one, or A,B for prefill and decode",
        "--attn",
        choices=ATTENTION_BACKENDS,
        takes_pair=True,
    )
    moe_backend: str = _flag(
        "auto", str, "device", "how a mixture of experts runs", choices=("auto", "fused", "torch")
    )
    cuda_graph_max_bs: int | None = _flag(
        None,
        int,
        "device",
        "largest batch in a CUDA graph; 0 for none (default: by memory)",
        "--graph",
        low=0,
    )

    tensor_parallel_size: int = _flag(
        1, int, "ranks", "worker processes that share the model, one a GPU", "--tp-size", "--tp", high=64
    )
    gpu_ids: str | None = _flag(
        None, str, "ranks", "each rank's GPU, as in 2,3; a repeated id shares a card (default: 0,1,...)"
    )
    executor: str = _flag(
        "local", str, "ranks", "child processes, or actors on a Ray cluster", choices=("local", "ray")
    )
    disable_pynccl: bool = _flag(
        False, bool, "ranks", "run collectives through torch.distributed, not by direct NCCL calls"
    )

    memory_ratio: float = _flag(
        0.9, float, "KV cache", "share of free GPU memory for weights, buffers and KV", low=0.01, high=1
    )
    num_pages: int | None = _flag(
        None, int, "KV cache", "capacity is this times --page-size tokens (default: by memory)"
    )
    num_states: int | None = _flag(
        None, int, "KV cache", "a hybrid model's states, with snapshots (default: by memory)", low=2
    )
    page_size: int | None = _flag(
        None, int, "KV cache", "tokens in a page (default: counts as 1, and the backend regroups them)"
    )
    kv_cache_dtype: str = _flag(
        "auto", str, "KV cache", "FP8 holds twice the tokens", choices=("auto", "fp8_e4m3", "fp8")
    )
    cache_type: str = _flag(
        "radix", str, "KV cache", "whether prefixes are reused", "--cache", choices=("radix", "naive")
    )
    dry_run: bool = _flag(False, bool, "KV cache", "print the memory plan and exit; needs only config.json")
    gpu_memory_gib: float | None = _flag(
        None, float, "KV cache", "with --dry-run, plan for a GPU of this size", high=2**20
    )

    max_running_requests: int = _flag(256, int, "scheduling", "requests that run at once", high=16384)
    max_prefill_length: int = _flag(
        8192, int, "scheduling", "most prompt tokens in one step", "--max-extend-length"
    )

    speculative_algorithm: str | None = _flag(
        None,
        str,
        "decoding",
        "propose tokens, and verify several in a step",
        choices=("ngram", "draft", "mtp", "eagle3"),
    )
    speculative_draft_model_path: str | None = _flag(
        None, str, "decoding", "for draft, a smaller model with the same tokenizer; for eagle3, the drafter"
    )
    speculative_num_steps: int | None = _flag(
        None, int, "decoding", "most draft tokens for a request in a step (default and limit: 7)", low=0
    )
    sampling_defaults: str = _flag(
        "model", str, "decoding", "whether generation_config.json gives them", choices=("model", "openai")
    )
    override_generation_config: dict[str, Any] | None = _flag(
        None, dict, "decoding", "changes to generation_config.json"
    )
    seed: int | None = _flag(
        None, int, "decoding", "seeds the requests that have no seed", low=-(2**63), high=2**63 - 1
    )
    deterministic: bool = _flag(False, bool, "decoding", "give a request the same bits whatever else runs")

    enable_lora: bool = _flag(False, bool, "training", "serve LoRA adapters beside the model")
    lora_modules: str | tuple[str, ...] | None = _flag(
        None, tuple, "training", "adapters to load, each as NAME=PATH; implies --enable-lora", "--lora-paths"
    )
    max_loras: int = _flag(
        8, int, "training", "different adapters that run at once", "--max-loras-per-batch", high=256
    )
    max_lora_rank: int = _flag(16, int, "training", "the highest rank of an adapter", high=1024)
    allow_runtime_updates: bool = _flag(
        False, bool, "training", "open the routes that load adapters and weights, pause and abort"
    )
    logprobs_mode: str = _flag(
        "raw_logprobs",
        str,
        "training",
        "the model's own distribution, or the one that was sampled",
        choices=("raw_logprobs", "processed_logprobs"),
    )

    step_timeout: float = _flag(
        60.0, float, "recovery", "seconds before a step counts as stuck", low=0.1, high=86400
    )
    max_restarts: int = _flag(
        3, int, "recovery", "worker restarts in a row before the server gives up", low=0
    )

    host: str = _flag("127.0.0.1", str, "serving", "address to listen on")
    port: int = _flag(1919, int, "serving", "port to listen on; 0 takes a free one", low=0, high=65535)
    served_model_name: str | tuple[str, ...] | None = _flag(
        None, tuple, "serving", "the model's names in the API (default: --model-path)"
    )
    api_key: str | None = _flag(
        None, str, "serving", "the key that every route but /health asks for", secret=True
    )
    allowed_origins: str | tuple[str, ...] | None = _flag(
        None, tuple, "serving", "origins whose web pages may read replies (CORS)"
    )
    ssl_certfile: str | None = _flag(None, str, "serving", "a PEM certificate chain, to serve HTTPS")
    ssl_keyfile: str | None = _flag(None, str, "serving", "its private key, if that is a file of its own")
    log_level: str | None = _flag(
        None,
        str,
        "serving",
        "the least that is logged (default: info)",
        choices=("debug", "info", "warning", "error", "critical"),
    )
    max_waiting_requests: int = _flag(8192, int, "serving", "sequences that may wait; more get a 429")
    max_waiting_tokens: int = _flag(2**23, int, "serving", "prompt tokens that may wait; more get a 429")
    response_store_mib: int = _flag(
        256, int, "serving", "memory for what /v1/responses stores; 0 stores nothing", low=0
    )
    incremental_streaming_output: bool = _flag(
        False, bool, "serving", "/generate streams only what is new, not all the output so far"
    )
    drain_timeout: float = _flag(
        30.0, float, "serving", "seconds that open requests get after SIGTERM", low=0, high=86400
    )
    num_tokenizer: int = _flag(
        0,
        int,
        "serving",
        "tokenizer processes; 0 shares the detokenizer's",
        "--tokenizer-count",
        low=0,
        high=64,
    )
    shell: bool = _flag(
        False, bool, "serving", "chat in the terminal instead of serving HTTP", "--shell-mode"
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not None or field.default is not None:
                field.metadata["flag"].check(flag_name(field.name), value)
        if self.load_format == "dummy":
            object.__setattr__(self, "dummy_weight", True)
        if self.lora_modules:
            object.__setattr__(self, "enable_lora", True)
        refuse_flags(list(self._conflicts()))

    def _conflicts(self) -> Iterator[str]:
        if self.ssl_keyfile and not self.ssl_certfile:
            yield "--ssl-keyfile needs --ssl-certfile"
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/*\s,]+", origin):
                yield f'--allowed-origins takes ["https://example.com", ...] or "*"; got {origin!r}'
        names = [name for name, _ in self.adapter_paths]
        for name, path in self.adapter_paths:
            if not name or not path or names.count(name) > 1 or name in (*self.model_names, self.model_path):
                yield f"--lora-modules takes NAME=PATH, each with a name of its own; got {name}={path}"
        if self.speculative_algorithm == "mtp" and self.speculative_draft_model_path:
            yield "mtp (EAGLE, NEXTN) uses the model's own layer; a separate drafter needs eagle3 or draft"
        elif (self.speculative_algorithm in ("draft", "eagle3")) != bool(self.speculative_draft_model_path):
            yield "--speculative-algorithm draft or eagle3, and --speculative-draft-model-path, go together"
        if "auto" not in (self.runner, self.task) and (self.runner == "generate") != (
            self.task == "generate"
        ):
            yield f"--runner {self.runner} doesn't go with --task {self.task}"
        for kind, count in (self.limit_mm_per_prompt or {}).items():
            if type(count) is not int or count < 0 or kind not in ("image", "video", "audio"):
                yield f'--limit-mm-per-prompt takes counts, as in {{"image": 4}}; got {kind}: {count!r}'
        for domain in self.media_domains:
            if not re.fullmatch(r"\*|[\w.-]+|[\da-f]*:[\da-f]*:[\da-f:.]*", domain):
                yield f'--allowed-media-domains takes hosts, such as example.com, or "*"; got {domain!r}'
        if self.allowed_local_media_path and not os.path.isdir(
            os.path.expanduser(self.allowed_local_media_path)
        ):
            yield f"--allowed-local-media-path {self.allowed_local_media_path!r} is not a folder"
        if self.gpu_memory_gib and not self.dry_run:
            yield "--gpu-memory-gib needs --dry-run; to use less of a card, see --memory-ratio"
        if self.gpu_ids and self.executor == "ray":
            yield "--gpu-ids doesn't go with --executor ray, where Ray gives each rank its GPU"
        if self.gpu_ids is not None and not (
            re.fullmatch(r"\s*\d{1,4}(\s*,\s*\d{1,4})*\s*", self.gpu_ids)
            and len(self.gpus) == self.tensor_parallel_size
        ):
            yield (
                f"--gpu-ids takes a GPU's number for each of the {self.tensor_parallel_size} ranks of "
                f"--tensor-parallel-size, with commas between; got {self.gpu_ids!r}"
            )

    @property
    def model_names(self) -> tuple[str, ...]:
        """The first is the one in replies."""
        return _several(self.served_model_name) or (self.model_path,)

    @property
    def adapter_paths(self) -> list[tuple[str, str]]:
        """The name and path of each of --lora-modules."""
        return [_name_and_path(word) for word in _several(self.lora_modules)]

    @property
    def origins(self) -> list[str]:
        """As browsers send them."""
        return [origin.lower().removesuffix("/") for origin in _several(self.allowed_origins)]

    @property
    def chosen_task(self) -> str:
        """--task, or without it --runner."""
        return self.runner if self.task == "auto" else self.task

    @property
    def max_images(self) -> int:
        """In one prompt. 0 leaves the vision tower out."""
        return 0 if self.language_model_only else (self.limit_mm_per_prompt or {}).get("image", _MAX_IMAGES)

    @property
    def media_domains(self) -> list[str]:
        return [
            domain.lower().strip("[]").removesuffix(".") for domain in _several(self.allowed_media_domains)
        ]

    @property
    def gpus(self) -> list[int]:
        """Each rank's."""
        return list(map(int, self.gpu_ids.split(",")) if self.gpu_ids else range(self.tensor_parallel_size))

    @property
    def attention_backends(self) -> tuple[str, str]:
        """For prefill and for decode."""
        names = self.attention_backend.split(",")
        return names[0].strip(), names[-1].strip()


def _several(words: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (words,) if isinstance(words, str) else words or ()


def _name_and_path(word: str) -> tuple[str, str]:
    """From NAME=PATH, from a path that is also the name, or from vLLM's JSON object."""
    if not word.startswith("{"):
        return word.split("=", 1)[0], word.split("=", 1)[-1]
    given = Flag(dict).read("--lora-modules", word)
    return str(given.get("name", "")), str(given.get("path", ""))


def refuse_flags(problems: list[str]) -> None:
    """Raises one StartupError for all the problems, if there are any."""
    if problems:
        heading = [f"{len(problems)} problems with the flags:"] if len(problems) > 1 else []
        raise StartupError("\n  ".join(heading + problems))


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def overlap_depth() -> int:
    """How many steps may be in flight."""
    disabled = os.environ.get("MINISGL_DISABLE_OVERLAP_SCHEDULING", "").lower() in ("1", "true", "yes", "on")
    return 1 if disabled else 2
