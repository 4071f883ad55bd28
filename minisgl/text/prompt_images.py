"""Puts a chat's images into its prompt: decodes them, and expands each to its placeholder tokens."""

import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from minisgl.core import RequestError, StartupError
from minisgl.core.errors import PromptTooLongError, one_line
from minisgl.core.images import ImageFile, PromptImage
from minisgl.core.messages import Chat, Submission
from minisgl.core.model_spec import VisionSpec
from minisgl.media.decoding import check_images, decode_image, image_digest
from minisgl.media.processors import ImageProcessor, Processed
from minisgl.text.templates.chat_template import ChatTemplate

_CACHE_BYTES = 2**28  # each turn of a chat brings all its images again


class PromptImages:
    """Each image has a marker in its message. Once rendered, that follows the image's placeholder."""

    def __init__(self, spec: VisionSpec, template: ChatTemplate) -> None:
        self.processor, self.token_id, tokenizer = ImageProcessor(spec), spec.token_id, template.tokenizer
        self.takes_parts = self.processor.tokens.placeholder in template.render_image_part()
        self.token = tokenizer.convert_ids_to_tokens(spec.token_id)
        if not self.token or tokenizer.encode(self.token, add_special_tokens=False) != [spec.token_id]:
            message = (
                f"the tokenizer has no token {spec.token_id}, which config.json says stands for an image"
            )
            raise StartupError(f"{message}; --language-model-only serves text without the vision tower")
        self._cache: OrderedDict[bytes, Processed] = OrderedDict()
        self._cached_bytes = 0

    def for_template(self, message: dict[str, Any], files: list[ImageFile]) -> dict[str, Any]:
        """Gives a user's images to the template as parts. In other roles, which few take, writes them out."""
        # Parts were joined by newlines, and the models were trained with none beside an image.
        pieces = re.split(rf"\n?({_any_marker(files)})\n?", message["content"])
        if len(pieces) == 1:
            return message
        if self.takes_parts and message["role"] == "user":
            parts: list[dict[str, str]] = []
            for index, text in enumerate(pieces):
                parts += [{"type": "image"}] * (index % 2) + [{"type": "text", "text": text}] * bool(text)
            return message | {"content": parts}
        placeholder, before, after = self.processor.tokens
        pieces[1::2] = [before + placeholder + after + marker for marker in pieces[1::2]]
        return message | {"content": "".join(pieces)}

    def tokenize(
        self, text: str, submission: Submission, encode: Callable[[str], list[int]], limit: int
    ) -> tuple[list[int], tuple[PromptImage, ...]]:
        """Returns a rendered chat's ids, and its images. Raises RequestError, as for more than `limit`."""
        chat, field = submission.prompt, submission.prompt_field
        assert isinstance(chat, Chat)
        by_marker, any_marker = {file.marker: file for file in chat.images}, _any_marker(chat.images)
        *pieces, last = re.split(f"({any_marker})", text)
        for marker in set(re.findall(any_marker, str(chat.messages))).difference(pieces[1::2]):
            raise _left_out(by_marker[marker])
        check_images(shown := [by_marker[marker] for marker in pieces[1::2]])
        # One token stands for each tile at first. Those that a user typed stand for None.
        texts, tiles, num_tokens = [], list[PromptImage | None](), 0
        for piece, file in zip(pieces[::2], shown, strict=True):
            before, placeholder, after = piece.rpartition(self.processor.tokens.placeholder)
            if not placeholder:
                raise _left_out(file)
            processed = self._processed(file, submission.cache_salt)
            texts += [before, self.token.join(processed.texts), after]
            tiles += [None] * before.count(self.token) + [*processed.tiles]
            if (num_tokens := num_tokens + sum(tile.length for tile in processed.tiles)) > limit:
                raise PromptTooLongError.of(
                    field, num_tokens, limit, f"{num_tokens} tokens or more in images"
                )
        return self._expand(encode("".join([*texts, last])), tiles)

    def _expand(
        self, ids: list[int], tiles: list[PromptImage | None]
    ) -> tuple[list[int], tuple[PromptImage, ...]]:
        prompt, images, done = list[int](), [], 0
        for tile in tiles:
            place = ids.index(self.token_id, done) + 1
            prompt += ids[done:place]
            if tile:
                images.append(replace(tile, start=len(prompt) - 1))
                prompt += [self.token_id] * (tile.length - 1)
            done = place
        return prompt + ids[done:], tuple(images)

    def _processed(self, file: ImageFile, salt: str) -> Processed:
        if not (processed := self._cache.get(digest := image_digest(file, salt))):
            image = decode_image(file)
            try:
                self._cache[digest] = processed = self.processor.process(image, digest)
            except ValueError as error:
                raise RequestError(
                    f"{file.field} doesn't suit this model: {one_line(error)}", file.field
                ) from None
            self._cached_bytes += _size(processed)
        self._cache.move_to_end(digest)
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= _size(self._cache.popitem(last=False)[1])
        return processed


def _left_out(file: ImageFile) -> RequestError:
    return RequestError(f"the chat template leaves out the image in {file.field}", file.field)


def _size(processed: Processed) -> int:
    return sum(tile.num_bytes for tile in processed.tiles)


def _any_marker(files: list[ImageFile]) -> str:
    return "|".join(file.marker for file in files)
