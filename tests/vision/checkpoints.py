"""Tiny checkpoints that read images, drawn pictures, and transformers' answer for them."""

import base64
import copy
import importlib
import io
import random

import torch
import transformers
from PIL import Image, ImageDraw

from tests.checkpoints import HYBRID, TINY, byte_tokenizer
from tests.models.gemma_files import SETTINGS

_SPECIALS = {
    "qwen": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "gemma4": ["<|image|>", "<|image>", "<image|>"],
    "smolvlm": ["<image>", "<fake_token_around_image>", "<global-img>"]
    + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
}
_PLACEHOLDERS = {
    "qwen": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
    "smolvlm": "<image>",
}
IMAGE_TOKEN = 258
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}]"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
_QWEN = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 64}
_QWEN3 = _QWEN | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
_QWEN_IDS = {"image_token_id": IMAGE_TOKEN, "vision_start_token_id": 259, "vision_end_token_id": 260}
_QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 64 * 30}}
_GEMMA4_TOWER = _TOWER | {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "position_embedding_size": 64,
}
_GEMMA4_PIXELS = {"patch_size": 4, "max_soft_tokens": 70}
_GEMMA4_IDS = {"image_token_id": IMAGE_TOKEN, "boi_token_id": 259, "eoi_token_id": 260}
_SMOL = {"scale_factor": 2, "image_token_id": IMAGE_TOKEN}
_SMOL_PIXELS = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}


def _mrope(sections, **others):
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": sections} | others
    }


_DEEP = {"num_hidden_layers": 3} | _mrope([4, 2, 2])
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
# transformers' model type, and the settings of the text model, the tower, the whole and the processor.
FAMILIES = {
    "qwen2_5_vl": (
        "qwen2_5_vl",
        _mrope([2, 3, 3]),
        _QWEN | {"window_size": 16, "fullatt_block_indexes": [1]},
        _QWEN_IDS,
        _QWEN_PIXELS,
    ),
    "qwen3_vl": ("qwen3_vl", _DEEP, _QWEN3, _QWEN_IDS, _QWEN_PIXELS),
    "qwen3_vl_moe": ("qwen3_vl_moe", _DEEP | _EXPERTS, _QWEN3, _QWEN_IDS, _QWEN_PIXELS),
    "qwen3_5": (
        "qwen3_5",
        HYBRID | _mrope([2, 1, 1], partial_rotary_factor=0.5),
        _QWEN | {"num_position_embeddings": 16},
        _QWEN_IDS,
        _QWEN_PIXELS,
    ),
    "gemma3": (
        "gemma3",
        SETTINGS["gemma3"],
        _SIGLIP | {"vision_use_head": False},
        {
            "mm_tokens_per_image": 16,
            "image_token_index": IMAGE_TOKEN,
            "boi_token_index": 259,
            "eoi_token_index": 260,
        },
        {"size": {"height": 32, "width": 32}},
    ),
    "gemma4": (
        "gemma4",
        SETTINGS["dense"] | {"use_bidirectional_attention": "vision"},
        _GEMMA4_TOWER | {"standardize": True},
        _GEMMA4_IDS,
        _GEMMA4_PIXELS,
    ),
    "gemma4_e2b": (
        "gemma4",
        SETTINGS["e2b"],
        _GEMMA4_TOWER | {"use_clipped_linears": True},
        _GEMMA4_IDS,
        _GEMMA4_PIXELS,
    ),
    "idefics3": ("idefics3", {"model_type": "llama", "pad_token_id": 0}, _SIGLIP, _SMOL, _SMOL_PIXELS),
    "smolvlm": ("smolvlm", {"model_type": "llama", "pad_token_id": 0}, _SIGLIP, _SMOL, _SMOL_PIXELS),
}


def _kind(model_type):
    return "qwen" if "qwen" in model_type else "smolvlm" if model_type == "idefics3" else model_type


def _processor_class(model_type):
    name = "qwen2_vl" if "qwen" in model_type else model_type
    module = importlib.import_module(f"transformers.models.{name}.image_processing_pil_{name}")
    return next(one for key, one in vars(module).items() if key.endswith("ImageProcessorPil"))


def write_vision_checkpoint(folder, family):
    model_type, text, tower, whole, pixels = copy.deepcopy(FAMILIES[family])
    config = transformers.AutoConfig.for_model(
        model_type, text_config=TINY | text, vision_config=tower, **whole
    )
    model, generator = (
        transformers.AutoModelForImageTextToText.from_config(config),
        torch.Generator().manual_seed(0),
    )
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):
            weight.uniform_(-7, -3, generator=generator)
        elif weight.dim() == 0:  # bounds that do clamp
            weight.fill_(2 if name.endswith("max") else -2)
        elif weight.dim() == 1:
            weight.normal_(0 if name.endswith("bias") else 1, 0.3, generator=generator)
            weight.mul_(0.25 if "k_norm" in name else 1)  # or Gemma 4's softmax would pick one key
        else:
            weight.normal_(0, weight[0].numel() ** -0.5, generator=generator)
    model.save_pretrained(folder)
    tokenizer, kind = byte_tokenizer(), _kind(model_type)
    tokenizer.add_tokens(_SPECIALS[kind], special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", _PLACEHOLDERS[kind])
    tokenizer.save_pretrained(folder)
    _processor_class(model_type)(**pixels).save_pretrained(folder)
    return folder


def picture(seed, size=(60, 44)):
    rng, image = random.Random(seed), Image.new("RGB", size, "white")
    for _ in range(12):
        xs, ys = (sorted(rng.choices(range(side), k=2)) for side in size)
        ImageDraw.Draw(image).ellipse((xs[0], ys[0], xs[1], ys[1]), fill=tuple(rng.choices(range(256), k=3)))
    return image


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    return (
        "data:image/png;base64,"
        + base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()
    )


def user(*parts):
    """A message in OpenAI's format, of strings and pictures."""
    content = [
        {"type": "text", "text": one}
        if isinstance(one, str)
        else {"type": "image_url", "image_url": {"url": data_url(one)}}
        for one in parts
    ]
    return {"role": "user", "content": content}


class Reference:
    """transformers' model and image processor, on a prompt that is spelled out here."""

    def __init__(self, folder):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        ).eval()
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self.kind = _kind(self.model.config.model_type)
        self.processor = _processor_class(self.model.config.model_type).from_pretrained(folder)

    @torch.inference_mode()
    def logprobs(self, parts, output):
        """For a user's message of these parts: the prompt's length, and each output token's distribution."""
        images = [one for one in parts if not isinstance(one, str)]
        extra = {"return_row_col_info": True} if self.kind == "smolvlm" else {}
        inputs = (
            dict(self.processor([images] if extra else images, return_tensors="pt", **extra))
            if images
            else {}
        )
        spelled = iter(self._spelled(inputs) if images else ())
        text = "".join(one if isinstance(one, str) else next(spelled) for one in parts)
        prompt = self.tokenizer.encode(f"<s>[user]{text}[assistant]", add_special_tokens=False)
        ids = torch.tensor([prompt + output[:-1]])
        if images and self.kind != "smolvlm":
            inputs["token_type_ids" if self.kind == "gemma3" else "mm_token_type_ids"] = (
                ids == IMAGE_TOKEN
            ).long()
        logits = self.model(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs).logits
        return len(prompt), logits[0, len(prompt) - 1 :].log_softmax(-1)

    def _spelled(self, inputs):
        if self.kind == "qwen":
            counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
            return [f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in counts]
        if self.kind == "gemma3":
            return [
                f"\n\n<start_of_image>{'<image_soft_token>' * 16}<end_of_image>\n\n"
                for _ in inputs.pop("num_crops")
            ]
        if self.kind == "gemma4":
            return [
                f"<|image>{'<|image|>' * int(n)}<image|>" for n in inputs.pop("num_soft_tokens_per_image")
            ]
        processor = transformers.Idefics3Processor(
            self.processor, copy.deepcopy(self.tokenizer), image_seq_len=16
        )
        grids = {name: inputs.pop(name) for name in ("rows", "cols")}
        return [processor.replace_image_token(grids, index) for index in range(len(grids["rows"][0]))]
