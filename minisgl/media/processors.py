"""Resizes and tiles images with transformers' processors, and says which tokens stand for them.

Pixels stay bytes until they are on the device, at a quarter of the size. `levels` has the float for each.
"""

import hashlib
import importlib
import math
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from minisgl.core import StartupError
from minisgl.core.errors import one_line
from minisgl.core.images import Array, PromptImage
from minisgl.core.model_spec import VisionSpec

_PROCESSORS = MappingProxyType(
    {"gemma3": "Gemma3", "gemma4": "Gemma4", "idefics3": "Idefics3", "smolvlm": "SmolVLM"}
)
_MAX_ASPECT = 200  # Qwen's processor refuses more


class Tokens(NamedTuple):
    """How a family's prompts spell an image."""

    placeholder: str  # what its chat template writes for one
    before: str = ""  # and around that
    after: str = ""


_QWEN_TOKENS = Tokens("<|image_pad|>", "<|vision_start|>", "<|vision_end|>")
_TOKENS = MappingProxyType(
    {"gemma3": Tokens("<start_of_image>"), "gemma4": Tokens("<|image|>")}
    | dict.fromkeys(("idefics3", "smolvlm"), Tokens("<image>"))
)


class Processed(NamedTuple):
    """A picture, ready for any prompt."""

    tiles: list[PromptImage]  # each as if it started the prompt
    texts: list[str]  # what comes before each tile's tokens, and then after the last


class ImageProcessor:
    def __init__(self, spec: VisionSpec) -> None:
        self.spec, self.tokens = spec, _TOKENS.get(spec.model_type, _QWEN_TOKENS)
        name = spec.model_type if spec.model_type in _PROCESSORS else "qwen2_vl"
        # From its module, because transformers 5.17 wrongly says that two of them need torchvision.
        module = importlib.import_module(f"transformers.models.{name}.image_processing_pil_{name}")
        try:
            kind = getattr(module, f"{_PROCESSORS.get(name, 'Qwen2VL')}ImageProcessorPil")
            self.processor = kind.from_dict(dict(spec.processor))
            self.levels = _as_array(_levels(self.processor))
            self.process(Image.new("RGB", (64, 64)), b"")
        except Exception as error:  # transformers raises many kinds
            raise StartupError(f"the image processor's settings don't work: {one_line(error)}") from None

    def process(self, image: Image.Image, digest: bytes) -> Processed:
        """`digest` identifies the image's pixels. Raises ValueError for a shape that the model can't take."""
        if max(image.size) > _MAX_ASPECT * min(image.size):
            raise ValueError(f"one of its sides is more than {_MAX_ASPECT} times the other")
        match self.spec.model_type:
            case "gemma3":
                tiles = [self._tile(self._run(image), self.spec.max_tokens)]
                texts = ["\n\n<start_of_image>", "<end_of_image>\n\n"]
            case "gemma4":
                made = self._run(image)
                tiles = [self._tile(made, int(made["num_soft_tokens_per_image"][0]), "image_position_ids")]
                texts = ["<|image>", "<image|>"]
            case "idefics3" | "smolvlm":
                tiles, texts = self._smolvlm(image)
            case _:
                tiles, texts = [self._qwen(image)], ["", ""]
        named = [
            PromptImage(0, length, hashlib.sha256(digest + b"%d" % index).digest(), inputs, columns)
            for index, (length, inputs, columns) in enumerate(tiles)
        ]
        if (longest := max(tile.length for tile in named)) > self.spec.max_tokens:
            raise ValueError(f"it would take {longest} tokens, and an image may have {self.spec.max_tokens}")
        return Processed(named, texts)

    def largest(self) -> PromptImage:
        """A blank image of as many tokens as any can have, or nearly."""
        side = math.isqrt(self.spec.processor["size"]["longest_edge"]) if self.spec.rope_axes else 1024
        return self.process(Image.new("RGB", (side, side)), b"").tiles[0]

    def _qwen(self, image: Image.Image) -> tuple[int, dict[str, Array], int]:
        made = self._run(image)
        _, rows, columns = (int(size) // self.processor.merge_size for size in made["image_grid_thw"][0])
        return self._tile(made, rows * columns, "image_grid_thw", columns=columns)

    def _smolvlm(self, image: Image.Image) -> tuple[list[tuple[int, dict[str, Array], int]], list[str]]:
        """The tiles row by row, and then the whole picture at the size of one."""
        made, edge = self._run(image, return_row_col_info=True), "<fake_token_around_image>"
        rows, columns = made["rows"][0][0], made["cols"][0][0]
        texts = [
            ("\n" if row and not column else "") + f"{edge}<row_{row + 1}_col_{column + 1}>"
            for row in range(rows)
            for column in range(columns)
        ]
        texts += [("\n\n" if rows else "") + f"{edge}<global-img>", edge]
        tiles = made["pixel_values"][0]
        return [self._tile({"pixel_values": tile[None]}, self.spec.max_tokens) for tile in tiles], texts

    def _run(self, image: Image.Image, **options: Any) -> Any:
        # The format is named, since a picture that is 1 or 3 pixels high would be taken for its channels.
        return self.processor(
            [np.asarray(image).transpose(2, 0, 1)],
            input_data_format="channels_first",
            do_convert_rgb=False,
            do_rescale=False,
            do_normalize=False,
            return_tensors="np",
            **options,
        )

    def _tile(
        self, made: Any, length: int, *others: str, columns: int = 0
    ) -> tuple[int, dict[str, Array], int]:
        inputs = {name: _as_array(made[name]) for name in others}
        pixels = _as_array(made["pixel_values"].astype(np.uint8, copy=False))
        return length, inputs | {"pixel_values": pixels, "levels": self.levels}, columns


def to_numpy(array: Array) -> np.ndarray:
    return np.frombuffer(array.data, array.dtype).reshape(array.shape)


def _as_array(values: np.ndarray) -> Array:
    return Array(values.dtype.name, values.shape, values.tobytes())


def _levels(processor: Any) -> np.ndarray:
    """[3, 256]: what the processor would make of each byte, in each channel."""
    levels = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
    if processor.do_rescale:
        levels = processor.rescale(levels, processor.rescale_factor)
    if processor.do_normalize:
        levels = processor.normalize(levels, processor.image_mean, processor.image_std)
    return np.asarray(levels[:, 0], np.float32)
