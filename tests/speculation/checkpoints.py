"""Tiny checkpoints with MTP layers, and tiny EAGLE-3 drafters, each with a reference for its logits.

A reference takes the tokens so far and the draft tokens after them, and gives the next one's logits.
"""

import json

import safetensors.torch
import torch
import transformers

from benchmarks.features.eagle3_model import Eagle3
from tests.checkpoints import GLM, HYBRID_MOE, VOCAB, edit_json, edit_tensors, write_checkpoint
from tests.deepseek_checkpoints import SIZES

_ROUTED = {
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 37,
    "n_group": 1,
    "topk_group": 1,
}
_SPARSE = {"first_k_dense_replace": 0}
# The settings of the model, and what differs in a model of one layer that is like its MTP layer.
MTP_FAMILIES = {
    "deepseek_v3": (SIZES, _SPARSE),
    "glm4_moe": (_ROUTED, _SPARSE),
    "glm_moe_dsa": (
        GLM | {"indexer_types": ["full", "full", "shared"]},
        _SPARSE | {"indexer_types": ["full"]},
    ),
    "qwen3_5_moe": (HYBRID_MOE, {"layer_types": ["full_attention"]}),
}


def _load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def write_with_mtp(root, family):
    """Returns the folder and the reference, where transformers runs the MTP layer as a model of its own."""
    (settings, changes), is_qwen = MTP_FAMILIES[family], family.startswith("qwen")
    folder = write_checkpoint(root / "model", family, **settings)
    alone = write_checkpoint(
        root / "layer",
        f"{family}_text" if is_qwen else family,
        **settings | changes | {"num_hidden_layers": 1},
    )
    target, layer, generator = _load(folder), _load(alone).model, torch.Generator().manual_seed(1)
    norms = [type(layer.norm)(64, layer.config.rms_norm_eps).requires_grad_(False) for _ in range(2)]
    for norm in norms:
        norm.weight += 0.3 * torch.randn(64, generator=generator)
    projection = torch.randn(64, 128, generator=generator) / 11
    block = "mtp.layers.0" if is_qwen else f"model.layers.{target.config.num_hidden_layers}"
    names = (
        ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]
        if is_qwen
        else ["enorm", "hnorm", "eh_proj", "shared_head.norm"]
    )
    weights = [*(norm.weight for norm in norms), projection, layer.norm.weight]
    tensors = {
        f"{'mtp' if is_qwen else block}.{name}.weight": one.data
        for name, one in zip(names, weights, strict=True)
    }
    for name, one in safetensors.torch.load_file(alone / "model.safetensors").items():
        if "layers.0." in name:
            tensors[f"{block}.{name.partition('layers.0.')[2]}"] = one
    edit_tensors(folder, lambda own: own | tensors)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)

    @torch.inference_mode()
    def reference(tokens, drafts):
        states = target.model(torch.tensor([tokens[:-1]])).last_hidden_state
        embeddings = target.model.embed_tokens(torch.tensor([tokens[1:] + drafts]))
        for _ in range(len(drafts) + 1):
            inputs = torch.cat([norms[0](embeddings[:, : states.shape[1]]), norms[1](states)], dim=-1)
            states = torch.cat(
                [states, layer(inputs_embeds=inputs @ projection.T).last_hidden_state[:, -1:]], dim=1
            )
        return target.lm_head(states[0, -1])

    return folder, reference


def features_of(target, tokens, layers):
    states = target.model(tokens, output_hidden_states=True).hidden_states
    return torch.cat([states[layer] for layer in layers], dim=-1)


def over_all_tokens(logits, token_ids):
    return torch.full((VOCAB,), -torch.inf).index_copy(0, token_ids, logits)


def write_with_eagle3(root):
    """Returns the model's folder, the drafter's, in the original format, and the reference."""
    folder, draft = write_checkpoint(root / "model", num_hidden_layers=8), root / "drafter"
    target, token_ids = _load(folder), torch.cat([torch.arange(10, 62, 4), torch.arange(65, 125)])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        drafter = Eagle3(target.config, token_ids).requires_grad_(False)
        for weight in drafter.parameters():
            weight += 0.3 * torch.randn_like(weight) * (weight.dim() == 1)
    draft.mkdir()
    safetensors.torch.save_file(drafter.state_dict(), draft / "model.safetensors")
    own = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "draft_vocab_size": len(token_ids),
    }
    (draft / "config.json").write_text(json.dumps(target.config.to_dict() | own))

    @torch.inference_mode()
    def reference(tokens, drafts):
        ids = torch.tensor([tokens + drafts])
        levels = drafter(features_of(target, ids, (2, 4, 5)), target.model.embed_tokens(ids), len(drafts) + 1)
        return over_all_tokens(levels[-1][0, len(tokens) - 2], token_ids)

    return folder, draft, reference
