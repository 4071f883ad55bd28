"""The time of a step with draft tokens, beside a plain one: one stream, dummy weights."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.shapes import SHAPES, hf_config, write_model
from minisgl import LLM, SamplingParams

_EAGLE3 = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "draft_vocab_size": 32000,
}


def always_draft(llm: LLM) -> None:
    """Makes every step draft as many tokens as the flags allow, however few are accepted."""
    assert llm._engine and llm._engine.speculation
    speculation = llm._engine.speculation
    most, ngrams = speculation.capacity.max_request_draft_tokens, speculation.ngrams
    speculation.choose_counts = lambda scheduler, masked: {  # type: ignore[method-assign]
        lease: most
        for lease in scheduler.running.values()
        if lease.decoding and (not ngrams or ngrams.can_propose(lease))
    }


def step_ms(folder: str, **flags: Any) -> float:
    """The model is made to repeat itself, so that an n-gram always matches. The host's share is timed too."""
    with LLM(folder, dummy_weight=True, **flags) as llm:
        assert llm._engine
        if flags:
            always_draft(llm)
        totals = llm._engine.scheduler.totals
        runs = []
        for count in (
            32,
            32,
            512,
        ):  # the first warms up, and the second takes the prompt's time off the third
            steps, start = totals.steps, time.perf_counter()
            llm.generate([[1] * 128], SamplingParams(logit_bias={1: 100}, max_tokens=count))
            runs.append((time.perf_counter() - start, totals.steps - steps))
        (short, few), (long, many) = runs[1:]
        return round(1000 * (long - short) / (many - few), 3)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features.verification", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    shape = SHAPES[parser.parse_args().shape]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as drafter:
        write_model(shape, Path(folder))
        config = hf_config(shape) | _EAGLE3
        config["draft_vocab_size"] = min(config["draft_vocab_size"], shape.vocab_size)
        Path(drafter, "config.json").write_text(json.dumps(config))
        cases: dict[str, dict[str, Any]] = {
            "verifying four": {"speculative_algorithm": "ngram", "speculative_num_steps": 4},
            "eagle3, three": {
                "speculative_algorithm": "eagle3",
                "speculative_draft_model_path": drafter,
                "speculative_num_steps": 3,
            },
        }
        print(json.dumps({"step": "plain", "ms": (plain := step_ms(folder))}), flush=True)
        for name, flags in cases.items():
            print(
                json.dumps(
                    {"step": name, "ms": (ms := step_ms(folder, **flags)), "ratio": round(ms / plain, 3)}
                ),
                flush=True,
            )


if __name__ == "__main__":
    main()
