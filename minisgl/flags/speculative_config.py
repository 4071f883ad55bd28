"""Translates vLLM's --speculative-config."""

from typing import Any

from minisgl.flags.rules import NoEffect, Outcome, Refusal, Settings

_TUNING = frozenset(
    {
        "prompt_lookup_max",
        "prompt_lookup_min",
        "disable_by_batch_size",
        "disable_padded_drafter_batch",
        "draft_tensor_parallel_size",
        "enforce_eager",
        "max_model_len",
    }
)


def speculative_config(given: dict[str, Any], _: Settings) -> list[Outcome]:
    given = {key.replace("-", "_"): value for key, value in given.items() if value is not None}
    method, model = given.pop("method", None), given.pop("model", None)
    if model in ("ngram", "[ngram]"):
        method, model = method or "ngram", None
    if not method and not model:
        return [Refusal("it needs a method, or a draft's model")]
    outcomes: list[Outcome] = [
        {"speculative_algorithm": method or "draft", "speculative_draft_model_path": model}
    ]
    if "num_speculative_tokens" in given:
        outcomes.append({"speculative_num_steps": given.pop("num_speculative_tokens")})
    if tuning := sorted(given.keys() & _TUNING):
        outcomes.append(NoEffect(f"only its {', '.join(tuning)}: speculation tunes itself"))
    if others := sorted(given.keys() - _TUNING):
        outcomes.append(Refusal(f"minisgl has nothing like its {', '.join(others)}"))
    return outcomes
