"""Features in combination. Seeded draws cover every pair of their values that can go together.

The plain result is that of `LLM` with what decides the answer: the weights, the cache's dtype, an adapter, an
image and a schema. A server must give the same with a drafter, two ranks, a tight pool and a killed worker.
"""

import itertools
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

from minisgl import LLM, SamplingParams
from tests.checkpoints import write_checkpoint
from tests.int4_packing import pack_checkpoint
from tests.quantising import quantise_checkpoint
from tests.servers import Server
from tests.speculation.checkpoints import write_with_eagle3, write_with_mtp
from tests.vision.checkpoints import FAMILIES as WITH_IMAGES
from tests.vision.checkpoints import picture, user, write_vision_checkpoint

OWN_DRAFTERS = {"llama": "eagle3", "deepseek_v3": "mtp", "qwen3_5_moe": "mtp"}
FEATURES = {
    "family": [*OWN_DRAFTERS, "qwen3_vl_moe", "qwen3_5", "gemma3", "gemma4_e2b"],
    "weights": ["floats", "fp8", "int4"],
    "cache": ["auto", "fp8"],
    "drafter": [None, "ngram", "draft", "own"],
    **{name: [False, True] for name in ("adapter", "image", "schema", "ranks", "tight", "killed")},
}
IN_CI = 2
SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 999}, "minItems": 50}
TOWERS = ("visual", "vision", "multi_modal")
MAX_TOKENS = 40


def pairs_of(case):
    return set(itertools.combinations(case.items(), 2))


def draw_cases():
    """Each next case is the one, of many draws, with the most pairs that no earlier one has."""
    rng, cases, covered = random.Random(0), [], set()
    drawn = ({name: rng.choice(values) for name, values in FEATURES.items()} for _ in range(1000))
    possible = [
        (case, pairs_of(case))
        for case in drawn
        if (not case["image"] or case["family"] in WITH_IMAGES)
        and (case["drafter"] != "own" or case["family"] in OWN_DRAFTERS)
    ]
    while (best := max(possible, key=lambda one: len(one[1] - covered)))[1] - covered:
        cases.append(best[0])
        covered |= best[1]
    return cases


def name_of(case):
    return "-".join(name if value is True else f"{name}={value}" for name, value in case.items() if value)


def write_model(case, root):
    """Returns the model's folder, and that of its EAGLE-3 drafter if it has one."""
    family, eagle3 = case["family"], None
    if family == "llama":
        folder, eagle3, _ = write_with_eagle3(root)
    elif family in OWN_DRAFTERS:
        folder, _ = write_with_mtp(root, family)
    else:
        folder = write_vision_checkpoint(root / "model", family)
    write_adapter(folder, root / "adapter")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    if case["weights"] == "fp8":
        folder = quantise_checkpoint(folder, block=16, skip=[*TOWERS, "eh_proj", "mtp.fc"])
    elif case["weights"] == "int4":
        unfit = [name for name, one in tensors.items() if one.dim() == 2 and one.shape[1] % 32]
        floats = dict.fromkeys([*TOWERS, *unfit, "eh_proj", "mtp.fc"])
        folder = pack_checkpoint(folder, "compressed-tensors", 32, False, floats)
    return folder, eagle3


def write_adapter(model, folder):
    generator, factors = torch.Generator().manual_seed(0), {}
    for name, weight in safetensors.torch.load_file(model / "model.safetensors").items():
        is_early = any(f"layers.{n}." in name for n in (0, 1)) and not any(
            part in name for part in (*TOWERS, "mtp")
        )
        if is_early and name.endswith(("o_proj.weight", "mlp.up_proj.weight")):
            (n, k), module = weight.shape, f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{module}.lora_A.weight"] = torch.randn(4, k, generator=generator) / k**0.5
            factors[f"{module}.lora_B.weight"] = torch.randn(n, 4, generator=generator) / 4
    folder.mkdir()
    safetensors.torch.save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4}))


def server_flags(case, folder, eagle3, root):
    flags = ["--num-pages", 192 if case["tight"] else 2048, "--page-size", 1 if case["tight"] else 4]
    if algorithm := OWN_DRAFTERS[case["family"]] if case["drafter"] == "own" else case["drafter"]:
        flags += ["--speculative-algorithm", algorithm]
    if algorithm == "draft":
        draft = write_checkpoint(root / "draft", num_hidden_layers=1)
        for file in folder.glob("tokenizer*"):
            shutil.copy(file, draft)
    if algorithm in ("draft", "eagle3"):
        flags += ["--speculative-draft-model-path", eagle3 if algorithm == "eagle3" else draft]
    if case["adapter"]:
        flags += ["--lora-modules", f"tuned={root / 'adapter'}"]
    return [*flags, "--tp", 1 + case["ranks"], "--max-prefill-length", 32, "--served-model-name", "base"]


def stream(server, body, kills):
    """Each token's id and logprob. With `kills`, a worker dies after the third."""
    tokens, logprobs = [], []
    with server.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        assert reply.status_code == 200, reply.read()
        for line in (line for line in reply.iter_lines() if line.startswith("data: {")):
            (choice,) = json.loads(line.removeprefix("data: "))["choices"]
            tokens += choice.get("token_ids") or []
            logprobs += [one["logprob"] for one in (choice.get("logprobs") or {}).get("content") or ()]
            if kills and len(tokens) >= 3:
                kills = server.children("worker")[0].kill()
    return list(zip(tokens, logprobs, strict=True))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=name_of(case), marks=[pytest.mark.slow] * (index >= IN_CI))
        for index, case in enumerate(draw_cases())
    ],
)
def test_a_combination_gives_the_plain_result(tmp_path, case):
    folder, eagle3 = write_model(case, tmp_path)
    chats = [[user("Once upon a time", *[picture(n % 2)] * case["image"], "ab" * 3 * n)] for n in range(4)]
    adapters = [("tuned" if n % 2 and case["adapter"] else None) for n in range(4)]
    params = {"temperature": 0, "max_tokens": MAX_TOKENS, "min_tokens": 0 if case["schema"] else MAX_TOKENS}
    params |= {"json_schema": SCHEMA} if case["schema"] else {}
    shared = {"dtype": "float32", "device": "cpu", "kv_cache_dtype": case["cache"], "max_running_requests": 4}
    with LLM(folder, num_pages=2048, enable_lora=case["adapter"], **shared) as llm:
        if case["adapter"]:
            llm.load_lora("tuned", tmp_path / "adapter")
        plain = llm.chat(chats, SamplingParams(logprobs=0, **params), lora=adapters)

    flags = [word for name, value in shared.items() for word in (f"--{name.replace('_', '-')}", value)]
    with (
        Server(folder, *flags, *server_flags(case, folder, eagle3, tmp_path)) as server,
        ThreadPoolExecutor() as pool,
    ):
        options = params | {"stream": True, "logprobs": True, "return_token_ids": True}
        bodies = [
            options | {"messages": chat, "model": name or "base"}
            for chat, name in zip(chats, adapters, strict=True)
        ]
        served = list(pool.map(stream, [server] * 4, bodies, [case["killed"], False, False, False]))
        if case["killed"]:
            server.wait_for_log("The workers are back")
        assert server.log.count("Replacing the workers") == case["killed"]

    # In an FP8 cache, a last bit can change a value by a sixteenth. After a tie, two replies may part.
    tolerance = 0.1 if case["cache"] == "fp8" else 1e-3
    for found, expected in zip(served, plain, strict=True):
        assert len(found) == MAX_TOKENS
        for (token, logprob), entry in zip(found, expected["logprobs"], strict=True):
            assert logprob == pytest.approx(entry["logprob"], abs=tolerance)
            if token != entry["token_id"]:
                break
