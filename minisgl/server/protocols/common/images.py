"""Fetches the images that a request names by URL, before its prompt goes to a tokenizer."""

from msgspec.structs import replace
from starlette.types import Scope

from minisgl.config import Config
from minisgl.core.messages import Chat, Submission


async def with_images_fetched(submission: Submission, config: Config, scope: Scope) -> Submission:
    """Their bytes count against the budget for bodies. Raises RequestError or QueueFullError."""
    chat = submission.prompt
    if not (isinstance(chat, Chat) and any(file.url for file in chat.images)):
        return submission
    from minisgl.media.fetching import fetch_images  # most servers never need an HTTP client

    images = await fetch_images(chat.images, config, scope["reservation"].grow)
    return replace(submission, prompt=replace(chat, images=images))
