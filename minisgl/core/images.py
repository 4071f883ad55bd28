"""A prompt's images on their way: from a client's files, to pixels, to rows that replace embeddings."""

from msgspec import Struct


class ImageFile(Struct, frozen=True):
    """An image as a client sent it, before it is decoded."""

    data: bytes  # a PNG, JPEG, WebP or GIF file, or so the client says
    marker: str = ""  # random text that stands in its place in the messages
    field: str = "messages"  # where the request has it, for errors
    low_detail: bool = False  # OpenAI's `detail: "low"`
    url: str = ""  # set while `data` is still to be fetched


class Array(Struct, frozen=True, array_like=True):
    """A NumPy array, for processes that pass it on without NumPy."""

    dtype: str  # as NumPy names it
    shape: tuple[int, ...]
    data: bytes  # in C order


class PromptImage(Struct, frozen=True):
    """What the vision tower encodes in one call, and the consecutive placeholder tokens that take its rows.

    A picture that is cut into tiles has one for each tile, so that its encoding can be spread over steps.
    """

    start: int  # the position of its first placeholder in the prompt
    length: int
    digest: bytes  # the same digest means the same `inputs`
    inputs: dict[str, Array]  # the pixels, and whatever else the tower takes from the processor
    columns: int = 0  # tokens in a row of the image, where positions depend on that

    @property
    def stop(self) -> int:
        return self.start + self.length

    @property
    def num_bytes(self) -> int:
        return sum(len(array.data) for array in self.inputs.values())


class ImageLimits(Struct, frozen=True):
    """What the memory plan allows for images, in tokens."""

    max_tokens: int  # of one image
    budget: int  # of the images that a step encodes. Its first may exceed that, and so may the oldest prompt
    cache_tokens: int  # rows of the tower's output that the device keeps; at least two images' worth
    bidirectional: bool  # an image's tokens see each other, so a chunk can't end among them


class Splice(Struct, array_like=True):
    """Consecutive tokens of a step whose embeddings are rows of an encoded image."""

    digest: bytes
    slot: int
    position: int  # of the first, in the slot's sequence
    first_row: int  # of the image
    count: int


class ImageWork(Struct):
    """What a step does with images, in this order."""

    kept: list[bytes] = []  # the digests of the encoded images that stay on the device; all others are freed
    encoded: list[PromptImage] = []  # the only place where pixels reach a worker
    splices: list[Splice] = []
