"""Random LoRA adapters, written by PEFT, which also gives their reference."""

import peft
import torch
import transformers

from minisgl import SamplingParams

PARAMS = SamplingParams(1.0, seed=0, max_tokens=8, logprobs=3, ignore_eos=True)
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def write_adapter(base, folder, seed=0, size=0.1, **settings):
    """Returns the model with that adapter on it."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = peft.get_peft_model(load(base), peft.LoraConfig(**{"target_modules": PROJECTIONS} | settings))
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(0, size)
    model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def assert_like(model, prompt, output, atol=2e-4):
    expected = (
        model(torch.tensor([prompt + output["token_ids"]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    )
    for row, entry in zip(expected, output["logprobs"], strict=True):
        top = entry["top_logprobs"] | {entry["token_id"]: entry["logprob"]}
        torch.testing.assert_close(torch.tensor([*top.values()]), row[[*top]], atol=atol, rtol=0)
