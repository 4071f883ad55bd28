"""Runs the vision tower, keeps its outputs, and lays out a step's image rows and M-RoPE positions."""

import itertools

import numpy as np
import torch
from torch import Tensor

from minisgl.checkpoint.vision_files import without_tower
from minisgl.checkpoint.weights.plain_modules import check_module, load_module, module_bytes
from minisgl.checkpoint.weights.weight_files import WeightFiles
from minisgl.core import StartupError
from minisgl.core.images import ImageLimits, ImageWork, PromptImage
from minisgl.core.model_spec import ModelSpec, VisionSpec
from minisgl.core.plan import Capacity, StepPlan
from minisgl.layers.weights import Runtime
from minisgl.media.processors import ImageProcessor, to_numpy
from minisgl.models.vision.inputs import ImageInputs
from minisgl.models.vision.tower import build_tower
from minisgl.worker.transfer import stage, upload

_MIN_CACHE_TOKENS = 8192


class ImagePlan:
    """What images cost, from a tower without weights. Refuses files that the tower can't be filled from."""

    def __init__(self, spec: ModelSpec, runtime: Runtime, files: WeightFiles | None) -> None:
        assert spec.vision
        self.spec, self.vision, self.itemsize = spec, spec.vision, runtime.dtype.itemsize
        try:
            self.tower = build_tower(spec.vision, runtime.dtype, torch.device("meta"))
            if files:
                check_module(self.tower, files)
        except StartupError as error:
            raise without_tower(error) from None

    def limits(self, budget: int) -> ImageLimits:
        most, bidirectional = (
            self.vision.max_tokens,
            any(map(self.spec.sees_ahead, range(len(self.spec.layers)))),
        )
        return ImageLimits(most, budget, max(2 * most, _MIN_CACHE_TOKENS), bidirectional)

    def parts(self, capacity: Capacity) -> dict[str, int]:
        """The bytes of the tower's weights; and of its largest image, its cache and a step's rows."""
        vision, limits = self.vision, capacity.images
        assert limits
        patches = vision.max_tokens * vision.patches_per_token
        peak = patches * self.tower.patch_bytes
        if vision.model_type == "gemma4":  # it pads every image, and so attends under a mask
            peak += patches**2 * (1 + self.itemsize)
        row = (1 + vision.deepstack_layers) * self.spec.hidden_size * self.itemsize
        rows = limits.cache_tokens + capacity.max_prefill_tokens + vision.max_tokens
        return {"tower": module_bytes(self.tower), "images": peak + rows * row}


class ImageRunner:
    def __init__(
        self, vision: VisionSpec, runtime: Runtime, files: WeightFiles | None, capacity: Capacity
    ) -> None:
        self.vision, self.device, self.dtype = vision, runtime.device, runtime.dtype
        self.runtime = runtime
        self.load_tower(files)
        self.bidirectional = bool(capacity.images and capacity.images.bidirectional)
        self.encoded: dict[bytes, Tensor] = {}  # by digest
        self.positions = _Positions(capacity, runtime.device) if vision.rope_axes else None
        self.of_text = ImageInputs(self.positions.offsets if self.positions else None)

    def check_tower(self, files: WeightFiles) -> None:
        check_module(build_tower(self.vision, self.dtype, torch.device("meta")), files)

    def load_tower(self, files: WeightFiles | None) -> None:
        """It is built anew, since loading may repack its layers, and no CUDA graph holds it."""
        vars(self).pop("tower", None)  # there may be no room for two
        self.tower = build_tower(self.vision, self.dtype, self.device)
        load_module(self.tower, files, self.runtime)

    def prepare(self, plan: StepPlan) -> ImageInputs:
        """Encodes the step's new images, and returns what the decoder needs of all of them."""
        if self.positions:
            self.positions.update(plan)
        if not (work := plan.images):
            return self.of_text
        self.encoded = {digest: self.encoded[digest] for digest in self.encoded.keys() & work.kept}
        for image in work.encoded:
            self.encoded[image.digest] = self._encode(image)
        return self._splice(plan, work)

    def largest_image(self) -> PromptImage:
        """For warming up: no real image takes more memory."""
        return ImageProcessor(self.vision).largest()

    def _encode(self, image: PromptImage) -> Tensor:
        inputs = {name: upload(to_numpy(array), self.device) for name, array in image.inputs.items()}
        pixels, levels = inputs["pixel_values"], inputs.pop("levels").to(self.dtype)
        channels = 256 * torch.arange(3, dtype=torch.int32, device=self.device)
        if self.vision.model_type == "gemma4":
            indices = pixels.view(-1, 3) + channels
        else:
            indices = pixels.view(len(pixels), 3, -1) + channels[:, None]
        inputs["pixel_values"] = levels.flatten().index_select(0, indices.flatten()).view(pixels.shape)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # or float32 would keep 10 bits
            rows: Tensor = self.tower(**inputs)
        return rows.to(self.dtype)

    def _splice(self, plan: StepPlan, work: ImageWork) -> ImageInputs:
        ends = list(itertools.accumulate(plan.counts))
        # What to add to a position in a slot's sequence, for its place among the step's tokens.
        shifts = {
            slot: end - length for slot, end, length in zip(plan.slots, ends, plan.lengths, strict=True)
        }
        indices, rows, lookahead = [], [], np.zeros(ends[-1], np.int32)
        for splice in work.splices:
            first = splice.position + shifts[splice.slot]
            indices.append(np.arange(first, first + splice.count, dtype=np.int64))
            rows.append(self.encoded[splice.digest][splice.first_row : splice.first_row + splice.count])
            lookahead[indices[-1]] = np.arange(splice.count)[::-1]
        return self.of_text._replace(
            indices=upload(np.concatenate(indices), self.device),
            rows=torch.cat(rows),
            lookahead=upload(lookahead, self.device) if self.bidirectional else None,
            pad_id=self.vision.pad_id,
        )


class _Positions:
    """M-RoPE's three positions of each token of a step, as offsets from its index in its sequence.

    An image at position p gives its tokens (p, p + row, p + column), and text resumes after the largest.
    CUDA graphs read `offsets`, which stays zero, and costs nothing, while no row has had an image.
    """

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.offsets = torch.zeros(capacity.max_step_tokens, 3, dtype=torch.int32, device=device)
        self._of_slots: dict[int, np.ndarray] = {}  # up to the token after the last image, as for all later
        self._is_zero = True

    def update(self, plan: StepPlan) -> None:
        for join in plan.joins:
            self._of_slots.pop(join.slot, None)
            if join.images:
                self._of_slots[join.slot] = _offsets_of(join.images)
        if not self._of_slots or self._of_slots.keys().isdisjoint(plan.slots):
            if not self._is_zero:
                self.offsets.zero_()
            self._is_zero = True
            return
        offsets, end = np.zeros((sum(plan.counts), 3), np.int32), 0
        for slot, count, length in zip(plan.slots, plan.counts, plan.lengths, strict=True):
            end += count
            if (own := self._of_slots.get(slot)) is not None:
                is_past = length - count >= len(own)
                offsets[end - count : end] = own[
                    -1 if is_past else np.arange(length - count, length).clip(max=len(own) - 1)
                ]
        self.offsets[:end].copy_(stage(offsets, self.offsets.device), non_blocking=True)
        self._is_zero = False


def _offsets_of(images: tuple[PromptImage, ...]) -> np.ndarray:
    offsets = np.zeros((images[-1].stop + 1, 3), np.int32)
    for image in images:
        index = np.arange(image.length)
        in_image = np.stack([0 * index, index // image.columns, index % image.columns], axis=1)
        offsets[image.start : image.stop] += in_image - index[:, None]
        offsets[image.stop :] += in_image.max() + 1 - image.length
    return offsets
