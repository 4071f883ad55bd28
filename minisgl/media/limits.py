"""What a prompt's images may cost. Their number is a flag, --limit-mm-per-prompt."""

from types import MappingProxyType

from minisgl.core import RequestError

# Pillow's name for each format that is read. Its many other decoders never see a client's bytes.
FORMATS = MappingProxyType(
    {"PNG": "image/png", "JPEG": "image/jpeg", "WEBP": "image/webp", "GIF": "image/gif"}
)
MAX_IMAGE_BYTES = 20 * 2**20
MAX_PROMPT_BYTES = 64 * 2**20
MAX_IMAGE_PIXELS = 2**26
MAX_PROMPT_PIXELS = 2**28
MAX_FETCH_SECONDS = 20  # for all of a prompt's URLs
MAX_REDIRECTS = 5


def check_image_bytes(num_bytes: int, field: str) -> None:
    if num_bytes > MAX_IMAGE_BYTES:
        raise RequestError(f"{field} is an image of more than {MAX_IMAGE_BYTES // 2**20} MiB", field)


def check_prompt_bytes(num_bytes: int, field: str) -> None:
    if num_bytes > MAX_PROMPT_BYTES:
        limit = MAX_PROMPT_BYTES // 2**20
        raise RequestError(f"{field} brings the prompt's images to more than {limit} MiB together", field)
