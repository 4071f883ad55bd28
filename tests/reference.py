"""transformers as the reference, and a way to see our own logits."""

import random

import torch
import transformers

from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.core import SamplingParams
from minisgl.core.messages import Request
from minisgl.distributed.group import Group
from minisgl.engine.engine import Engine
from minisgl.worker.worker import Worker

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def reference_model(folder, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager"
    )
    if model.config.model_type == "gpt_oss":  # transformers 5.17 takes 7, whatever the config says
        for layer in model.model.layers:
            layer.mlp.experts.limit = model.config.swiglu_limit
    return model.to(DEVICE).eval()


@torch.inference_mode()
def reference_logits(model, prompt, output):
    """The logits from which each of the output's tokens is drawn."""
    tokens = torch.tensor([prompt + output[:-1]], device=DEVICE)
    return model(tokens, logits_to_keep=len(output)).logits[0].float().cpu()


@torch.inference_mode()
def reference_greedy(model, prompt, count, **settings):
    tokens = torch.tensor([prompt], device=DEVICE)
    model.generation_config.eos_token_id = None
    made = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), do_sample=False, max_new_tokens=count, **settings
    )
    return made[0, len(prompt) :].tolist()


def random_prompts(lengths, vocab=256, shared=0):
    """Every second prompt starts with the same `shared` tokens."""
    rng = random.Random(0)
    prefix = rng.choices(range(vocab), k=shared)
    return [(prefix * (i % 2) + rng.choices(range(vocab), k=n))[:n] for i, n in enumerate(lengths)]


def run_and_record(config, prompts, counts, group=None):
    """Sample `counts` tokens after the prompts. Returns each one's output and the logits behind it."""
    worker = Worker(config, open_checkpoint(config), group or Group())
    engine, sample, owners, logits_at = Engine(config, worker), worker.sampler.sample, {}, {}
    submit = worker.submit

    def recording_submit(plan):
        owners.update({join.slot: join.noise_key for join in plan.joins})
        submit(plan)

    def recording_sample(logits, plan, *columns):
        for slot, length, row in zip(
            plan.slots, plan.lengths, logits[: plan.num_sampled].clone(), strict=False
        ):
            logits_at[owners[slot], length] = row
        return sample(logits, plan, *columns)

    worker.submit, worker.sampler.sample = recording_submit, recording_sample
    outputs = [[] for _ in prompts]
    for i, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
        engine.accept([Request(i, prompt, SamplingParams(temperature=1, max_tokens=count), i, frozenset())])
    while not engine.scheduler.is_idle:
        for event in engine.step():
            outputs[event.id] += event.token_ids
    logits = [
        torch.stack([logits_at[i, len(prompt) + k] for k in range(count)]).cpu()
        for i, (prompt, count) in enumerate(zip(prompts, counts, strict=True))
    ]
    return outputs, logits


def errors_against_float32(folder, prompts, outputs, logits, dtype=None):
    """On our tokens: our logits' relative error, and that of transformers in `dtype`."""

    def all_logits(dtype):
        model = reference_model(folder, dtype)
        return torch.cat([reference_logits(model, *pair) for pair in zip(prompts, outputs, strict=True)])

    exact = all_logits(torch.float32)
    theirs = all_logits(dtype) if dtype else exact
    return [float((found - exact).norm() / exact.norm()) for found in (torch.cat(logits), theirs)]
