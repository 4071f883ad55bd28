"""What images change in one forward pass of the decoder."""

from typing import NamedTuple

from torch import Tensor


class ImageInputs(NamedTuple):
    rope_offsets: Tensor | None = None  # [at least tokens, 3]: M-RoPE's positions, less the token's index
    indices: Tensor | None = None  # [image tokens]: their places among the step's tokens
    rows: Tensor | None = None  # [image tokens, 1 + deepstack layers, hidden_size], from the vision tower
    lookahead: Tensor | None = None  # [tokens]: how many tokens of the same bidirectional image follow each
    pad_id: int | None = None

    def splice(self, token_ids: Tensor, embeddings: Tensor) -> Tensor:
        """Overwrites the placeholders' embeddings. Returns the ids by which per-layer inputs are found."""
        if self.indices is None or self.rows is None:
            return token_ids
        embeddings.index_copy_(0, self.indices, self.rows[:, 0])
        return token_ids if self.pad_id is None else token_ids.index_fill(0, self.indices, self.pad_id)

    def add_deepstack(self, hidden: Tensor, layer: int) -> None:
        """Adds the features that belong after this layer, if any, to the images' hidden states."""
        if self.indices is not None and self.rows is not None and layer + 1 < self.rows.shape[1]:
            hidden.index_add_(0, self.indices, self.rows[:, layer + 1])


NO_IMAGES = ImageInputs()
