"""Trains a small EAGLE-3 drafter for a Llama on the model's own text, and measures it in the engine."""

import argparse
import copy
import json
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from transformers import AutoModelForCausalLM

from benchmarks.features.eagle3_model import Eagle3
from benchmarks.features.eagle3_text import MAX_QUESTIONS, own_text
from benchmarks.features.verification import always_draft
from minisgl import LLM, SamplingParams

_HELD_OUT, _BATCH = 24, 4
_TRAINED_LEVELS, _DRAFT_TOKENS = 2, 3


class Example(NamedTuple):
    tokens: Tensor  # a prompt and its reply
    prompt_length: int
    features: Tensor  # [tokens, 3 x hidden_size]: what enters layers 2, L / 2 and L - 3
    final: Tensor  # [tokens, hidden_size]: what the model's head reads


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features.eagle3", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the text and the drafter; what it holds is used again")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=MAX_QUESTIONS)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--vocabulary", type=int, default=2048, help="tokens that the drafter's head scores")
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args(argv)
    folder, target = (
        arguments.folder,
        AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32),
    )
    folder.mkdir(parents=True, exist_ok=True)
    if not (text := folder / "text.json").exists():
        text.write_text(json.dumps(own_text(arguments.model, arguments.questions, arguments.max_tokens)))
    pairs, config = json.loads(text.read_text()), copy.deepcopy(target.requires_grad_(False).config)
    held_out, seen = pairs[:_HELD_OUT], pairs[_HELD_OUT:]
    counts = torch.tensor([token for _, reply in seen for token in reply]).bincount(
        minlength=config.vocab_size
    )
    token_ids = counts.topk(arguments.vocabulary).indices.sort().values
    torch.manual_seed(0)
    drafter = Eagle3(config, token_ids)
    if (weights := folder / "model.safetensors").exists():
        drafter.load_state_dict(safetensors.torch.load_file(weights))
    else:
        _train(drafter, target, token_ids, _examples(target, seen), arguments.epochs)
        safetensors.torch.save_file(drafter.state_dict(), weights)
        own = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "num_hidden_layers": 1,
            "draft_vocab_size": len(token_ids),
        }
        (folder / "config.json").write_text(json.dumps(config.to_dict() | own))
    print(json.dumps({"by": "script"} | _evaluate(drafter, target, _examples(target, held_out))), flush=True)
    _measure(arguments.model, folder, held_out)


def _examples(target: Any, pairs: list[list[list[int]]]) -> list[Example]:
    count, examples = target.config.num_hidden_layers, []
    for prompt, reply in tqdm(pairs, "Reading the model's states", disable=None):
        tokens = torch.tensor(prompt + reply)
        states = target.model(tokens[None], output_hidden_states=True).hidden_states
        features = torch.cat([states[layer][0] for layer in (2, count // 2, count - 3)], dim=1)
        examples.append(Example(tokens, len(prompt), features, states[-1][0]))
    return examples


def _train(drafter: Eagle3, target: Any, token_ids: Tensor, examples: list[Example], epochs: int) -> None:
    """Teaches it the model's distribution over the replies' tokens, also from its own states."""
    head, rng = target.lm_head.weight[token_ids], random.Random(0)
    drafter.lm_head.weight.data.copy_(head)
    # The states' sizes differ widely from layer to layer, so `fc` learns on scaled ones.
    scale = torch.cat([one.features[one.prompt_length :] for one in examples[:64]]).square().mean(0).sqrt()
    starts = range(0, len(examples), _BATCH)
    optimizer = torch.optim.AdamW(drafter.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, epochs * len(starts), pct_start=0.05, cycle_momentum=False
    )
    for epoch in range(epochs):
        losses = []
        rng.shuffle(examples)
        for start in tqdm(starts, f"Epoch {epoch}", disable=None):
            batch = examples[start : start + _BATCH]
            tokens, features, final = (
                pad_sequence([one[at] for one in batch], batch_first=True) for at in (0, 2, 3)
            )
            firsts, ends = torch.tensor([(one.prompt_length, len(one.tokens)) for one in batch]).T[..., None]
            places, loss = torch.arange(tokens.shape[1]), torch.zeros(())
            for level, logits in enumerate(
                drafter(features / scale, target.model.embed_tokens(tokens), _TRAINED_LEVELS)
            ):
                counted = (places >= firsts - 1) & (places + level + 2 < ends)
                wanted = (final.roll(-level - 1, dims=1)[counted] @ head.T).softmax(-1)
                loss += 0.8**level * F.cross_entropy(logits[counted], wanted)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        print(json.dumps({"epoch": epoch, "loss": round(statistics.mean(losses), 3)}), flush=True)
    drafter.fc.weight.data /= scale


@torch.inference_mode()
def _evaluate(drafter: Eagle3, target: Any, examples: list[Example]) -> dict[str, int]:
    """Walks through each reply as the engine would, with the same number of draft tokens in every step."""
    proposed = accepted = 0
    for tokens, prompt_length, features, _ in examples:
        levels = drafter(features[None], target.model.embed_tokens(tokens)[None], _DRAFT_TOKENS)
        rows = torch.cat(levels).argmax(-1)
        guesses, length = rows + drafter.d2t[rows], prompt_length + 1
        while length < len(tokens):
            count = min(_DRAFT_TOKENS, len(tokens) - length - 1)
            right = int((guesses[:count, length - 2] == tokens[length : length + count]).cumprod(0).sum())
            proposed, accepted, length = proposed + count, accepted + right, length + right + 1
    return {"proposed": proposed, "accepted": accepted}


def _measure(model: str, folder: Path, pairs: list[list[list[int]]]) -> None:
    """One stream at a time. The engines take turns, so a change in the machine's speed meets all alike."""
    flags: dict[str, Any] = {"speculative_algorithm": "eagle3", "speculative_draft_model_path": folder}
    common: dict[str, Any] = {"dtype": "float32", "cache_type": "naive"}
    engines = {
        "plain": LLM(model, **common),
        "eagle3": LLM(model, **flags, **common),
        "eagle3, always three": LLM(model, speculative_num_steps=_DRAFT_TOKENS, **flags, **common),
    }
    always_draft(engines["eagle3, always three"])
    seconds, same = dict.fromkeys(engines, 0.0), dict.fromkeys(engines, 0)
    for prompt, reply in pairs:
        for name, llm in engines.items():
            began = time.perf_counter()
            (output,) = llm.generate(prompt, SamplingParams(max_tokens=len(reply)))
            seconds[name] += time.perf_counter() - began
            same[name] += output["token_ids"] == reply
    for name, llm in engines.items():
        assert llm._engine
        totals = llm._engine.scheduler.totals
        figures = {"proposed": totals.proposed_tokens, "accepted": totals.accepted_tokens, "same": same[name]}
        speed = {
            "tok/s": round(totals.output_tokens / seconds[name], 1),
            "gain": round(seconds["plain"] / seconds[name], 2),
        }
        print(json.dumps({"by": name} | figures | speed))


if __name__ == "__main__":
    main()
