"""Tiny random checkpoints, written by transformers so that they have the real files and tensor names."""

import json
import re

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

BOS, EOS = 256, 257  # token n below these is the byte n
VOCAB = 301  # more than the tokenizer has, and a multiple of no rank count or tile
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}]{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TINY = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
# Of its layers only the second and sixth are sparse. No rank count divides the experts' width.
MOE = {
    "num_hidden_layers": 6,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [3],
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 37,
    "norm_topk_prob": True,
}
MINIMAX = {
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
}
# Most prompts are longer than `index_topk`. With fewer indexer heads, scores would tie at zero.
GLM = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "indexer_types": ["full", "shared", "full"],
    "first_k_dense_replace": 1,
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 37,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
    "index_n_heads": 24,
    "index_head_dim": 16,
    "index_topk": 12,
}
# Full attention in the middle, so that a linear layer comes first and last.
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
HYBRID_MOE = HYBRID | {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 37,
    "shared_expert_intermediate_size": 50,
}
_HYBRIDS = {
    "qwen3_5": HYBRID,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe": HYBRID_MOE,
    "qwen3_5_moe_text": HYBRID_MOE,
    "qwen3_next": HYBRID_MOE,
}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "num_position_embeddings": 4}


def byte_tokenizer():
    vocab = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def write_checkpoint(folder, family="llama", *, tokenizer=None, max_shard_size="5GB", **config):
    """`family` is a transformers model type, and `config` overrides the tiny sizes."""
    model = _random_model(family, TINY | _HYBRIDS.get(family, {}) | config)
    generator = torch.Generator().manual_seed(0)
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("bias")]
    for name, weight in [*model.named_parameters(), *biases]:
        # Norms start as ones and biases as zeros, where a bug in either would pass.
        if name.endswith("A_log"):  # a state fades over 20 to 1,000 tokens, so that an old one matters
            weight.data.uniform_(-7, -3, generator=generator)
        elif weight.dim() == 1:
            adds_one = family in _HYBRIDS and not name.endswith("linear_attn.norm.weight")
            weight.data.normal_(0 if name.endswith("bias") or adds_one else 1, 0.3, generator=generator)
        else:
            weight.data.normal_(0, weight.shape[-1] ** -0.5, generator=generator)
        weight.data.copy_(weight.bfloat16())  # so that every dtype loads the same weights
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return folder


def _random_model(family, settings):
    """Qwen3.5 comes as published, wrapped together with a vision tower, unless `family` ends in "_text"."""
    if family not in ("qwen3_5", "qwen3_5_moe"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **settings)
        )
    config = transformers.AutoConfig.for_model(
        family,
        text_config=settings,
        vision_config=_VISION | {"out_hidden_size": settings["hidden_size"]},
        tie_word_embeddings=settings.get("tie_word_embeddings", False),
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def edit_json(path, *, remove=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in remove} | changes))


def edit_tensors(folder, change):
    """`change` takes the tensors by their names, and returns those to store."""
    file = folder / "model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load(file.read_bytes())), file, {"format": "pt"})


def stacked_experts(tensors):
    """The same tensors with each layer's experts in two stacks, and their FP8 scales in two more."""
    stacks, others = {}, {}
    for name, tensor in tensors.items():
        if not (match := re.fullmatch(r"(.+experts)\.(\d+)\.(\w+)_proj\.weight(.*)", name)):
            others[name] = tensor
            continue
        stack = f"{match[1]}.{'down' if match[3] == 'down' else 'gate_up'}_proj{match[4]}"
        stacks.setdefault(stack, {}).setdefault(int(match[2]), {})[match[3]] = tensor
    return others | {
        name: torch.stack(
            [torch.cat([one[key] for key in sorted(one)]) for _, one in sorted(experts.items())]
        )
        for name, experts in stacks.items()
    }
