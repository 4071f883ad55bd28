"""Decodes image files into RGB pixels as a viewer shows them, and hashes them for the prefix cache."""

import hashlib
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from minisgl.core import RequestError
from minisgl.core.errors import one_line
from minisgl.core.images import ImageFile
from minisgl.media.limits import FORMATS, MAX_IMAGE_PIXELS, MAX_PROMPT_PIXELS

_LOW_DETAIL_SIZE = (512, 512)  # as at OpenAI
_MAX_HEADER_READS = 2**14  # Pillow parses headers in Python, and a real one takes dozens
_MAX_JPEG_SCANS = 500  # each is a pass over the whole picture, and a real file has about ten
_JPEG_SCAN_MARKER = b"\xff\xda"


def image_digest(file: ImageFile, salt: str = "") -> bytes:
    """SHA-256 of all that decides an image's pixels, and of the cache salt. It needs no decoding."""
    digest = hashlib.sha256(hashlib.sha256(salt.encode()).digest() + bytes([file.low_detail]))
    digest.update(file.data)
    return digest.digest()


def check_images(files: Iterable[ImageFile]) -> None:
    """Check the formats and sizes of a prompt's images, from their headers alone. Raises RequestError."""
    total = 0
    for file in files:
        with _opened(file) as image:
            total += image.width * image.height
        if total > MAX_PROMPT_PIXELS:
            message = f"{file.field} brings the prompt's images to more than {MAX_PROMPT_PIXELS:,} pixels"
            raise RequestError(message, file.field)


def decode_image(file: ImageFile) -> Image.Image:
    """Decode a file, or an animation's first frame, to upright RGB. Raises RequestError."""
    with _opened(file) as image:
        pixels = as_shown(image)
        if file.low_detail:
            pixels.thumbnail(_LOW_DETAIL_SIZE)
        return pixels


def as_shown(image: Image.Image) -> Image.Image:
    """A new RGB image without metadata: turned as its EXIF says, and white where it is transparent."""
    image.load()
    pixels = _rgb(image)
    with suppress(Exception):  # damaged EXIF is common, and viewers show the picture all the same
        ImageOps.exif_transpose(pixels, in_place=True)
    pixels.info = {}
    return pixels


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # `convert` would clip all above 255 to white
        grey = np.asarray(image)
        levels = (grey >> 8).astype(np.uint8)
        levels[grey == image.info.get("transparency", -1)] = 255
        pixels = Image.fromarray(levels).convert("RGB")
    elif image.has_transparency_data:
        pixels = Image.new("RGB", image.size, "white")
        rgba = image if image.mode == "RGBA" else image.convert("RGBA")
        pixels.paste(rgba, mask=rgba)
    else:
        pixels = image.convert("RGB")
    pixels.info = dict(image.info)
    return pixels


class _Stream(io.BytesIO):
    """A file that fails after a number of reads."""

    reads_left: float = _MAX_HEADER_READS

    def read(self, size: int | None = -1) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise OSError("its header has too many parts")
        return super().read(size)


@contextmanager
def _opened(file: ImageFile) -> Iterator[Image.Image]:
    """Read a file's header and check it. Whatever fails here or in the block becomes a RequestError."""
    too_large = f"has more than {MAX_IMAGE_PIXELS:,} pixels; scale it down"
    try:
        with Image.open(stream := _Stream(file.data), formats=tuple(FORMATS)) as image:
            stream.reads_left = float("inf")
            if image.width * image.height > MAX_IMAGE_PIXELS:
                problem = f"is {image.width} x {image.height}, and so {too_large}"
            elif image.format in ("JPEG", "MPO") and _has_too_many_scans(image, file.data):
                problem = f"is a JPEG of more than {_MAX_JPEG_SCANS} scans"
            else:
                yield image
                return
    except Image.DecompressionBombError:
        problem = too_large
    except UnidentifiedImageError:
        problem = "is not a PNG, JPEG, WebP or GIF image"
    except Exception as error:  # Pillow's decoders raise many kinds
        problem = f"is a broken image: {one_line(error)}"
    raise RequestError(f"{file.field} {problem}", file.field)


def _has_too_many_scans(image: Image.Image, data: bytes) -> bool:
    return bool(image.info.get("progressive")) and data.count(_JPEG_SCAN_MARKER) > _MAX_JPEG_SCANS
