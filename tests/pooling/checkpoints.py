"""Tiny embedding models and rerankers, with the files that sentence-transformers writes."""

import json
import string

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.checkpoints import edit_json

LETTERS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *string.ascii_lowercase]
CONTEXT = 40


def letter_tokenizer(family):
    """A token for each letter. BERT marks a pair's second text by its type, and RoBERTa by two separators."""
    tokenizer = Tokenizer(models.BPE({one: id for id, one in enumerate(LETTERS)}, [], unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    pair = "[CLS] $A [SEP] $B:1 [SEP]:1" if family == "bert" else "[CLS] $A [SEP] [SEP] $B [SEP]"
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", pair, [("[CLS]", 0), ("[SEP]", 2)]
    )
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", sep_token="[SEP]", model_input_names=names
    )


def write_encoder(folder, family="bert", kind=transformers.AutoModel, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(LETTERS),
        max_position_embeddings=CONTEXT + 2 * (family != "bert"),
        pad_token_id=1,
        **sizes | {"num_labels": 1} | changes,
    )
    model, generator = kind.from_config(config), torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        mean = float(weight.dim() == 1 and not name.endswith("bias"))
        weight.normal_(mean, 0.2, generator=generator)
    model.save_pretrained(folder)
    letter_tokenizer(family).save_pretrained(folder)
    return folder


def write_modules(folder, *modules):
    """Each module after the transformer is its class's name, and its config."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        path = f"{index}_{kind}"
        listed.append(
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        )
        if config:
            (folder / path).mkdir()
            edit_json(folder / path / "config.json", **config)
        if kind == "Dense":
            linear = torch.nn.Linear(config["in_features"], config["out_features"])
            tensors = {f"linear.{name}": one for name, one in linear.state_dict().items()}
            safetensors.torch.save_file(tensors, folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder
