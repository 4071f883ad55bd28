"""Trains a tiny model with policy gradients: rollouts from minisgl, a step in torch, and the weights back.

The model starts at random, and is rewarded for repeating the digit that it is given.
"""

import tempfile
from collections.abc import Iterator

import torch
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from minisgl import LLM, SamplingParams

DIGITS, CHOICES, LENGTH, TEMPERATURE = 10, 16, 3, 0.8


def new_model(folder: str) -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=DIGITS, bos_token_id=None, eos_token_id=None, **sizes))
    model.save_pretrained(folder)
    digits = Tokenizer(models.BPE({str(digit): digit for digit in range(DIGITS)}, []))
    PreTrainedTokenizerFast(tokenizer_object=digits).save_pretrained(folder)
    return model


def train(steps: int = 30) -> Iterator[tuple[float, float]]:
    """Yields each step's mean reward, and the largest gap between the engine's and the trainer's logprobs."""
    with tempfile.TemporaryDirectory() as folder:
        model = new_model(folder)
        optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
        with LLM(folder, "float32", num_pages=2048, logprobs_mode="processed_logprobs") as llm:
            for step in range(steps):
                params = [
                    SamplingParams(
                        TEMPERATURE, n=CHOICES, max_tokens=LENGTH, logprobs=0, seed=DIGITS * step + digit
                    )
                    for digit in range(DIGITS)
                ]
                rollouts = llm.generate([[digit] for digit in range(DIGITS)], params)
                tokens = torch.tensor([[one["prompt_index"], *one["token_ids"]] for one in rollouts])
                sampled = torch.tensor([[entry["logprob"] for entry in one["logprobs"]] for one in rollouts])

                rewards = (tokens[:, 1:] == tokens[:, :1]).float().mean(1).view(DIGITS, CHOICES)
                advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)
                distributions = (model(tokens[:, :-1]).logits / TEMPERATURE).log_softmax(-1)
                logprobs = distributions.gather(2, tokens[:, 1:, None])[..., 0]
                optimizer.zero_grad()
                (-advantages * logprobs).mean().backward()
                optimizer.step()

                llm.update_weights(model.state_dict())
                yield rewards.mean().item(), (logprobs - sampled).abs().max().item()


if __name__ == "__main__":
    for reward, gap in train():
        print(f"reward {reward:.2f}, logprobs within {gap:.1e}")
