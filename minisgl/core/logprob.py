from msgspec import Struct

LOGPROB_FLOOR = -9999.0  # JSON has no infinity


class Logprob(Struct, array_like=True, gc=False):
    """What the model thought of one token, before penalties, biases, masks and temperature."""

    token_id: int
    logprob: float | None  # None for a prompt's first token
    top_ids: list[int] = []  # the likeliest tokens in its place, best first
    top_logprobs: list[float] = []
    # The detokenizer adds these.
    token_bytes: bytes = b""
    top_bytes: list[bytes] = []
