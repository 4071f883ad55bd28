"""An image as a client sent it, before it is decoded."""

from msgspec import Struct


class ImageFile(Struct, frozen=True):
    """One of `Chat.images`. A message refers to it with the part `{"type": "image", "index": n}`."""

    data: bytes  # a PNG, JPEG, WebP or GIF file, or so the client says
    field: str = "messages"  # where the request has it, for errors
    low_detail: bool = False  # OpenAI's `detail: "low"`
    url: str = ""  # set while `data` is still to be fetched
