"""Takes the images out of a request's messages, in any protocol's format, and leaves markers in the text.

All that handles messages then sees only text. The tokenizer process finds the markers in the prompt.
"""

import base64
import io
import re
import secrets
from typing import Any
from urllib.parse import unquote_to_bytes

from minisgl.core import RequestError
from minisgl.core.images import ImageFile
from minisgl.media.limits import check_image_bytes, check_prompt_bytes

_IMAGE_TYPES = ("image", "image_url", "input_image", "image_pil")
_OTHER_MEDIA = (
    "audio",
    "audio_url",
    "input_audio",
    "video",
    "video_url",
    "input_video",
    "file",
    "input_file",
)
_NESTING_KEYS = ("content", "output", "source")  # a call's arguments are never looked into
_SIZE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width", "transformations")
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")


class ImageParts:
    """Collects the images of one prompt. With `max_images` 0 it leaves them in, to be refused later."""

    def __init__(self, max_images: int) -> None:
        self.max_images = max_images
        self.files: list[ImageFile] = []

    def mark(self, value: Any, field: str, in_result: bool = False) -> Any:
        """Returns a message, an item or a list of them, with markers for its images. Raises RequestError."""
        if not self.max_images:
            return value
        if isinstance(value, list):
            return [self.mark(item, f"{field}[{index}]", in_result) for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        kind = str(value.get("type"))
        if kind in _IMAGE_TYPES:
            return {"type": "text", "text": self._add(value, field)}
        is_pdf = (
            kind == "document"
            and isinstance(source := value.get("source"), dict)
            and source.get("type") in ("base64", "url")
        )
        if kind in _OTHER_MEDIA or is_pdf:
            if not in_result:
                raise RequestError(
                    f"{field} is of type {kind}, but this server reads only text and images", field
                )
            # A result stays in the history, so a refusal would end the conversation for good.
            return {
                "type": "text",
                "text": f"[A part of type {kind} was left out here: only text and images are read.]",
            }
        in_result = in_result or value.get("role") == "tool" or kind.endswith(("tool_result", "_output"))
        inner = (key for key in _NESTING_KEYS if key in value)
        return value | {key: self.mark(value[key], f"{field}.{key}", in_result) for key in inner}

    def _add(self, part: dict[str, Any], field: str) -> str:
        if len(self.files) == self.max_images:
            message = f"{field} is an image beyond the {self.max_images} that a prompt may have"
            raise RequestError(f"{message} (--limit-mm-per-prompt)", field)
        given = part.get("image_url")
        detail = (given if isinstance(given, dict) else part).get("detail")
        if detail not in (None, "auto", "low", "high", "original"):
            raise RequestError(f"{field} has a detail that is not auto, low, high or original", field)
        settings = part | (given if isinstance(given, dict) else {})
        for key in _SIZE_KEYS:
            if settings.get(key) not in (None, {}, {"oversized_image": "downsize"}):
                raise RequestError(
                    f"{field} has {key}, but --mm-processor-kwargs decides every image's size", field
                )
        data, url = _source(part, field)
        # Letters and digits pass through any filter of a template.
        self.files.append(ImageFile(data, f"image{secrets.token_hex(10)}", field, detail == "low", url))
        check_prompt_bytes(sum(len(file.data) for file in self.files), field)
        return self.files[-1].marker


def _source(part: dict[str, Any], field: str) -> tuple[bytes, str]:
    """The image's bytes, or else the URL to fetch them from."""
    match part:
        case {"source": {"type": "base64", "data": str(text)}}:
            return _from_base64(text, field), ""
        case (
            {"image_url": str(url) | {"url": str(url)}}
            | {"source": {"type": "url", "url": str(url)}}
            | {"url": str(url)}
            | {"image": str(url)}
        ) if url:
            return (_from_data_url(url, field), "") if url[:5].lower() == "data:" else (b"", url)
        case {"image_pil": image} | {"image": image} if hasattr(image, "getbands"):
            return _from_pillow(image), ""
    raise RequestError(f"{field} needs an image as base64 or by its URL; this server stores no files", field)


def _from_data_url(url: str, field: str) -> bytes:
    """Its media type is ignored, since clients often name the wrong one."""
    header, _, text = url.partition(",")
    if re.search(r";\s*base64\s*$", header[-32:], re.IGNORECASE):
        return _from_base64(unquote_to_bytes(text).decode("latin-1") if "%" in text else text, field)
    raise RequestError(f"{field} must be a data URL in base64, as in data:image/png;base64,...", field)


def _from_base64(text: str, field: str) -> bytes:
    text = text.translate(_URL_SAFE)
    check_image_bytes(len(text) * 3 // 4, field)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise RequestError(f"{field} is not valid base64", field) from None


def _from_pillow(image: Any) -> bytes:
    from minisgl.media.decoding import as_shown  # only `LLM` is given these, and the frontend needs no Pillow

    as_shown(image).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
