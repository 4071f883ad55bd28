"""What every protocol does about images, before a prompt goes to a tokenizer."""

from typing import Any

from msgspec.structs import replace
from starlette.types import Scope

from minisgl.config import Config
from minisgl.core import RequestError
from minisgl.core.messages import Chat, Submission


def refuse_processor_settings(fields: dict[str, Any], max_images: int) -> None:
    """The memory plan rests on the processor's settings. A model that reads no images may ignore them."""
    if max_images and fields.get("mm_processor_kwargs"):
        message = "mm_processor_kwargs can't be set for one request; the server has --mm-processor-kwargs"
        raise RequestError(message, "mm_processor_kwargs")


async def with_images_fetched(submission: Submission, config: Config, scope: Scope) -> Submission:
    """Fetches the images that are named by URL, whose bytes count against the budget for bodies."""
    chat = submission.prompt
    if not (isinstance(chat, Chat) and any(file.url for file in chat.images)):
        return submission
    from minisgl.media.fetching import fetch_images  # most servers never need an HTTP client

    images = await fetch_images(chat.images, config, scope["reservation"].grow)
    return replace(submission, prompt=replace(chat, images=images))
