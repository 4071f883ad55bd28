"""What the prefix cache knows a prompt by: its tokens, and all else that changes their KV."""

from minisgl.core.messages import Request


def cache_keys(request: Request, key_shift: int) -> tuple[str, list[int]]:
    """Returns the salt at the radix tree's root, and a key for each token: by default the token's id."""
    salt = f"{request.adapter} {request.cache_salt}"
    keys = list(request.prompt) if request.images else request.prompt
    for image in request.images:
        keys[image.start] = ~int.from_bytes(image.digest)  # negative, and so unlike any token
    if key_shift:  # a drafter's KV depends on the next token, which the last position doesn't have yet
        return f"{keys[0]} {salt}", [*keys[1:], 0]
    return salt, keys
