"""From a command line, a config file or keywords to a `Config`."""

import dataclasses
import logging
import re
import shlex
from pathlib import Path

import msgspec
import pytest

from minisgl.cli import parse_flags
from minisgl.config import Config, flag_name
from minisgl.core import StartupError
from minisgl.flags.foreign import FOREIGN, FOREIGN_VALUES
from minisgl.flags.keywords import parse_keywords
from minisgl.flags.names import FIELDS
from tests.servers import ROOT

YARN = {"rope_type": "yarn", "factor": 4.0}
NGRAM = {"speculative_algorithm": "ngram"}
MTP = {"speculative_algorithm": "mtp"}
DRAFT = {"speculative_algorithm": "draft", "speculative_draft_model_path": "d"}


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    for variable in ("MINISGL_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(variable, raising=False)
    level = (logger := logging.getLogger("minisgl")).level
    yield
    logger.setLevel(level)


def parse(line):
    return parse_flags(shlex.split(line))


def refusal(line):
    with pytest.raises(StartupError) as error:
        parse(line)
    return str(error.value)


@pytest.mark.parametrize("line", ["--model-path m", "--model=m", "m", "serve m", "serve --model m", "-- m"])
def test_the_ways_to_name_the_model(line):
    assert parse(line) == Config("m")


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("--graph 0 --cache naive", {"cuda_graph_max_bs": 0, "cache_type": "naive"}),
        ("--max-extend-length 64 --tokenizer-count 2", {"max_prefill_length": 64, "num_tokenizer": 2}),
        ("--memory-ratio .5 --dummy-weight", {"memory_ratio": 0.5, "dummy_weight": True}),
        ("--tp_size=2 --api_key=a_b", {"tensor_parallel_size": 2, "api_key": "a_b"}),
        ("--load_format dummy", {"load_format": "dummy", "dummy_weight": True}),
        ("--api-key -Xy_z", {"api_key": "-Xy_z"}),
        ("--tool-call-parser minimax_m2", {"tool_call_parser": "minimax-m2"}),
        ("--tool-call-parser Qwen3-Coder", {"tool_call_parser": "qwen3_coder"}),
        ("--tool-call-parser deepseekv3", {"tool_call_parser": "deepseek_v3"}),
        ("--tool-call-parser deepseekv31", {"tool_call_parser": "deepseek_v31"}),
        ("--tool-call-parser deepseekv32", {"tool_call_parser": "deepseek_v32"}),
        (
            "--tool-call-parser glm --reasoning-parser glm47",
            {"tool_call_parser": "glm45", "reasoning_parser": "glm45"},
        ),
        ("--reasoning-parser deepseek-v3 --tokenizer-mode deepseek_v32", {"reasoning_parser": "deepseek_v3"}),
        ("--tool-call-parser qwen3_xml", {"tool_call_parser": "qwen3_coder"}),
        ("--tool-call-parser openai", {"tool_call_parser": "gpt-oss"}),
        ("--reasoning-parser openai_gptoss", {"reasoning_parser": "gpt-oss"}),
        ("--reasoning-parser deepseek_r1", {"reasoning_parser": "deepseek-r1"}),
        ("--reasoning-parser minimax_m2_append_think", {"reasoning_parser": "minimax-append-think"}),
        ("--dtype half -tp 2", {"dtype": "float16", "tensor_parallel_size": 2}),
        ("--max-model-len 32k", {"max_seq_len_override": 32000}),
        ("--max-model-len 32K", {"max_seq_len_override": 32768}),
        ("--context-length 25.6k", {"max_seq_len_override": 25600}),
        ("--max-model-len 99 --max-model-len -1", {}),
        ("--speculative-algorithm NGRAM", NGRAM),
        ("--attention-backend flashinfer", {"attention_backend": "fi"}),
        ("--attn FLASH_ATTN,fi", {"attention_backend": "fa,fi"}),
        ("--max-num-seqs 4 --block-size 32", {"max_running_requests": 4, "page_size": 32}),
        ("--enforce-eager --cuda-graph-max-bs 8", {"cuda_graph_max_bs": 0}),
        ("--enforce-eager --no-enforce-eager", {}),
        ("--trust-remote-code --no-trust-remote-code", {}),
        ("--max-prefill-tokens 999 --chunked-prefill-size 64", {"max_prefill_length": 64}),
        ("--max-total-tokens 1K --page-size 16", {"num_pages": 64, "page_size": 16}),
        ("--num-gpu-blocks-override 9", {"num_pages": 9, "page_size": 16}),
        ("--base-gpu-id 2 --tp 2", {"gpu_ids": "2,3", "tensor_parallel_size": 2}),
        ("--seed 0 --no-enable-prefix-caching", {"seed": 0, "cache_type": "naive"}),
        (
            "--generation-config vllm --log-level WARN",
            {"sampling_defaults": "openai", "log_level": "warning"},
        ),
        (
            """--speculative-config '{"method": "ngram", "num_speculative_tokens": 5}'""",
            NGRAM | {"speculative_num_steps": 5},
        ),
        (
            "--speculative-config.model d --speculative_config.num_speculative_tokens=3",
            DRAFT | {"speculative_num_steps": 3},
        ),
        (
            "--speculative-algorithm NEXTN --speculative-num-draft-tokens 3",
            MTP | {"speculative_num_steps": 2},
        ),
        ("--speculative-config.method qwen3_next_mtp", MTP),
        (
            "--speculative-algo EAGLE3 --speculative-draft-model-path d",
            DRAFT | {"speculative_algorithm": "eagle3"},
        ),
        ("--speculative-algorithm STANDALONE --speculative-draft-model-path d", DRAFT),
        (
            """--rope-scaling '{"rope_type": "yarn", "factor": 4.0}' --hf-overrides '{"a": 1}'""",
            {"hf_overrides": {"a": 1, "rope_scaling": YARN}},
        ),
        (
            "--hf-overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor 4.0",
            {"hf_overrides": {"rope_scaling": YARN}},
        ),
        ("--default-chat-template-kwargs.think False", {"default_chat_template_kwargs": {"think": False}}),
        ("""--allowed-origins '["http://a", "http://b"]'""", {"allowed_origins": ("http://a", "http://b")}),
        ("--shell-mode", {"shell": True, "cuda_graph_max_bs": 1, "max_running_requests": 1}),
        ("--shell --graph 0", {"shell": True, "cuda_graph_max_bs": 0, "max_running_requests": 1}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_flags_set(line, settings):
    config = parse(f"m {line}")
    assert config == Config("m", **settings)
    assert msgspec.json.decode(msgspec.json.encode(config), type=Config) == config  # as a child gets it
    assert parse_keywords(vars(config)) == config  # as `check` passes it on


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("--served-model-name x m", ("x",)),
        ("--served-model-name x y m --port 1", ("x", "y")),
        ("m --served-model-name x y", ("x", "y")),
        ("--served-model-name x y --model m", ("x", "y")),
        ("--served-model-name x y --api-key k m", ("x", "y")),
    ],
)
def test_with_no_other_model_the_last_name_is_the_model(line, names):
    assert (parse(line).model_path, parse(line).model_names) == ("m", names)


def test_flags_without_effect_share_one_log_line(caplog):
    flags = ["--enable-prefix-caching", "--enable-metrics", "--ep-size 8", "--data-parallel-size 1", "-O3"]
    with caplog.at_level(logging.INFO, "minisgl"):
        assert parse(" ".join(["m", *flags])) == Config("m")
    [line] = caplog.messages
    assert all(f"{flag.split()[0]} (" in line for flag in flags)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "--model-path is required"),
        ("m --port http", "--port takes an integer from 0 to 65535; got 'http'"),
        ("m --port", "--port needs a value"),
        ("m --dtype int8", "--dtype takes one of auto, float16"),
        ("m --memory-ratio 90", "--memory-ratio takes a number from"),
        ("m --memory-ratio nan", "--memory-ratio takes a number from"),
        ("m --num-pages -1", "--num-pages takes an integer of 1 or more"),
        ("m --max-model-len 32kb", "^--max-model-len takes an integer of 2 or more; got '32kb'"),
        ("m --gpu_memory_utilization=90", "^--gpu_memory_utilization takes a number from"),
        ("m --dp-size 2", "--dp-size is refused: .*run several servers"),
        ("m --attn torch,torch,torch", "--attn takes one of"),
        ("m --num_page=5", "did you mean --num-pages"),
        ("m --max-model-length 5", "did you mean --max-model-len"),
        ("--model m --dummy-weight true", "unexpected argument 'true'"),
        ("m --served-model-name caf\udce9", "--served-model-name.* not valid UTF-8"),
        ("m --api-key ''", "--api-key takes one key"),
        ("m --hf-overrides {a:1}", "--hf-overrides takes a JSON object"),
        ("""m --hf-overrides '{"a": NaN}'""", "--hf-overrides takes a JSON object"),
        ("m --allowed-origins example.com", "--allowed-origins takes"),
        ("m --ssl-keyfile k", "--ssl-keyfile needs --ssl-certfile"),
        ("m --ssl-cert-reqs 2", "doesn't check client certificates"),
        ("m --lora-modules a=b a=d", "--lora-modules takes NAME=PATH, each with a name of its own"),
        ("m --calculate-kv-scales", "^--calculate-kv-scales is refused"),
        ("m --limit-mm-per-prompt.image many", "^--limit-mm-per-prompt takes counts"),
        ("m --allowed-media-domains https://example.com", "^--allowed-media-domains takes hosts"),
        ("m --allowed-local-media-path absent", "is not a folder"),
        ("m --runner pooling --task generate", "doesn't go with"),
        ("m --speculative-algorithm EAGLE --speculative-draft-model-path d", "uses the model's own layer"),
        (
            "m --speculative-config.method medusa",
            "^--speculative-config takes one of ngram, draft, mtp, eagle3",
        ),
        ("m -sc.method ngram -sc.quantization fp8", "nothing like its quantization"),
        ("m --config", "--config needs a value"),
        ("m --config absent.yaml", "can't read --config absent.yaml: No such file"),
    ],
    ids=ascii,
)
def test_a_bad_flag_is_named(line, message):
    assert re.search(message, refusal(line))


def test_all_bad_flags_are_reported_at_once():
    heading, *lines = refusal("m n --port x --frobnicate 3 --calculate-kv-scales --dtype").splitlines()
    assert heading == "5 problems with the flags:"
    for name in ("'n'", "--port", "--frobnicate", "--calculate-kv-scales", "--dtype"):
        assert sum(name in line for line in lines) == 1


@pytest.mark.parametrize(
    "line",
    ["m --apikey=SECRET", "--apikey SECRET m", "'--apikey=SECRET words'", "m '--apikey SECRET'"],
)
def test_an_unknown_flags_value_is_not_shown(line):
    assert refusal(line) == "unknown argument '--apikey'; did you mean --api-key?"


@pytest.mark.parametrize(
    "line", ["m --api-key SECRET SECRET", "m --hf-token SECRET", "m --api-key SECRET\udce9"]
)
def test_a_refused_key_is_not_shown(line):
    assert "SECRET" not in refusal(line)


def test_the_key_comes_from_the_environment_where_the_flag_is_absent(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    monkeypatch.setenv("MINISGL_API_KEY", "")
    assert parse("m").api_key == "theirs"
    monkeypatch.setenv("MINISGL_API_KEY", "ours")
    assert parse("m").api_key == "ours"
    assert parse("m --api-key typed").api_key == "typed"


def test_their_variable_for_modelscope_is_followed(monkeypatch):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    assert parse("m").model_source == "modelscope"
    assert parse("m --model-source huggingface").model_source == "huggingface"


FILE = """\
# a comment
model: m
port: 8000
api-key: 0123
served_model_name: [3.10, b]
dtype: half
max-model-len: 32K
tool-call-parser: none
quantization: null
trust-remote-code: yes
deterministic: false
no-enable-prefix-caching: true
compilation-config: '{"mode": 3}'
hf-overrides:
  rope_scaling: {rope_type: yarn, factor: 4.0}
"""
FROM_FILE = Config(
    "m",
    port=8000,
    api_key="0123",
    served_model_name=("3.10", "b"),
    dtype="float16",
    max_seq_len_override=32768,
    tool_call_parser="none",
    trust_remote_code=True,
    cache_type="naive",
    hf_overrides={"rope_scaling": YARN},
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_and_the_command_line_that_wins_over_it(tmp_path, encoding):
    (file := tmp_path / "flags.yaml").write_text(FILE, encoding, newline="\r\n")
    assert parse(f"serve --config {file}") == FROM_FILE
    assert parse_keywords({"config": file, "dtype": "auto"}) == FROM_FILE
    assert parse(f"other --port 1 --enable-prefix-caching --config={file}") == dataclasses.replace(
        FROM_FILE, model_path="other", port=1, cache_type="radix"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\napi-key: 'SECRET", "line 2"),
        ("port:8000", "lines such as `port: 8000`"),
        ("api-key:", r"api-key in \S+ needs a value"),
        ("port: 1\nport: 2", "line 2: port is there twice"),
        ("prot: 1\ndtype: int8", r"(?s)2 problems.*did you mean --port.*dtype in \S+ takes"),
        ("hf-overrides: {a: 2026-01-01}", "takes a JSON object"),
        ("hf-overrides: !!python/name:os.getcwd {}", "line 1"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, text, message):
    (file := tmp_path / "flags.yaml").write_text(text)
    assert re.search(message, said := refusal(f"m --config {file}"))
    assert "SECRET" not in said


def test_keywords_have_the_same_names_and_take_python_values():
    keywords = {
        "model": Path("m"),
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "data_parallel_size": 1,
        "swap_space": 4,
        "compilation_config": 3,
        "max_model_len": "1K",
        "gpu_ids": [3],
        "speculative_config": {"method": "ngram", "prompt_lookup_max": 4},
        "enable_lora": False,
        "tokenizer": None,
    }
    assert parse_keywords(keywords) == Config(
        "m", cuda_graph_max_bs=0, cache_type="naive", max_seq_len_override=1024, gpu_ids="3", **NGRAM
    )
    with pytest.raises(StartupError, match=r"(?s)did you mean 'max_num_seqs'.*can't be calibrated"):
        parse_keywords({"model": "m", "max_num_seq": 1, "calculate_kv_scales": True})


def test_the_table_leads_to_our_flags_and_values_and_hides_none():
    ours = {name for field, flag in FIELDS.items() for name in (flag_name(field), *flag.aliases)}
    assert ours & FOREIGN.keys() == set()
    assert {meaning for meaning in FOREIGN.values() if isinstance(meaning, str)} <= FIELDS.keys()
    for (field, _), value in FOREIGN_VALUES.items():
        assert not isinstance(value, str) or value in FIELDS[field].choices


def test_the_page_for_those_who_migrate_names_every_foreign_flag():
    page = (ROOT / "docs/migrating.md").read_text(encoding="utf-8")
    assert [name for name in FOREIGN if not re.search(f"`{name}[` ]", page)] == []


def test_adapters_as_vllm_and_sglang_write_them():
    config = parse_flags(["m", "--lora-paths", "a=b=c", "d/e", '{"name": "f", "path": "g"}'])
    assert config.enable_lora and config.adapter_paths == [("a", "b=c"), ("d/e", "d/e"), ("f", "g")]
