"""The drafters against the libraries that define them: transformers' MTP, and `speculators`."""

import pytest
import torch
import transformers

from tests.checkpoints import TINY, VOCAB, write_checkpoint
from tests.speculation.checkpoints import features_of, over_all_tokens, write_with_mtp
from tests.speculation.test_drafters import assert_drafts_like

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_our_mtp_reference_is_transformers_own(tmp_path, family, monkeypatch):
    """Its `MtpModel` drafts one token for each layer, so it can vouch only for the first."""
    from transformers.modeling_layers import MtpModel

    folder, reference = write_with_mtp(tmp_path, family)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    monkeypatch.setattr(model, "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.2.*"])
    tokens = torch.arange(20, 40)[None]
    with torch.inference_mode():
        states = model.model(tokens[:, :-1]).last_hidden_state
        mtp = MtpModel.from_pretrained(model)
        logits = mtp(tokens[:, 1:], states, torch.ones(1, 19), torch.arange(1, 20)[None], None)[1]
    torch.testing.assert_close(logits[0, 0], reference(tokens[0].tolist(), []), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"norm_before_residual": True, "fc_norm": True, "eagle_aux_hidden_state_layer_ids": [1, 3]},
        {"norm_before_fc": True, "norm_output": True, "kind": "qwen3", "layers": 2},
    ],
    ids=["plain", "norms", "qwen3"],
)
def test_files_of_speculators(tmp_path, settings):
    eagle3 = pytest.importorskip("speculators.models.eagle3", reason="pip install speculators")
    folder, settings = write_checkpoint(tmp_path / "model", num_hidden_layers=8), dict(settings)
    target, token_ids = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.arange(10, 290, 4)
    sizes = {key: getattr(target.config, key) for key in TINY} | {
        "num_hidden_layers": settings.pop("layers", 1)
    }
    layers = transformers.AutoConfig.for_model(
        settings.pop("kind", "llama"), **sizes, attn_implementation="eager"
    )
    config = eagle3.Eagle3SpeculatorConfig(
        transformer_layer_config=layers, draft_vocab_size=len(token_ids), **settings
    )
    drafter, generator = (
        eagle3.Eagle3DraftModel(config).requires_grad_(False),
        torch.Generator().manual_seed(0),
    )
    for weight in drafter.parameters():
        weight.normal_(
            *((1, 0.3) if weight.dim() == 1 else (0, weight.shape[1] ** -0.5)), generator=generator
        )
    drafter.load_vocab_mappings(
        torch.isin(torch.arange(VOCAB), token_ids), token_ids - torch.arange(len(token_ids))
    )
    drafter.save_pretrained(tmp_path / "drafter")
    levels = []
    drafter.lm_head.register_forward_hook(lambda _, __, logits: levels.append(logits))

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def reference(tokens, drafts):
        ids = torch.tensor([tokens + drafts])
        features = features_of(target, ids, settings.get("eagle_aux_hidden_state_layer_ids", (2, 4, 5)))
        drafter(features[:, :-1], ids[:, 1:], torch.zeros_like(ids[:, 1:]), ttt_steps=len(drafts) + 1)
        return over_all_tokens(levels[-1][0, len(tokens) - 2], token_ids)

    flags = {"speculative_algorithm": "eagle3", "speculative_draft_model_path": tmp_path / "drafter"}
    assert_drafts_like(reference, folder, flags)
