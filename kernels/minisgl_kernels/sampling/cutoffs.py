"""Top-k, top-p and min-p filtering, as one threshold per row of logits. Shapes are as in sampling.py."""

from torch import Tensor

from minisgl_kernels.sampling.sampling import Setting, without_nan


def find_cutoffs(logits: Tensor, slots: Tensor, settings: Tensor) -> Tensor:
    """Return each row's threshold, [rows]: the logits at or above it pass top-k, then top-p, then min-p.

    Logits that tie with the last one to pass also pass.
    """
    inverse_temperature, top_k, top_p, min_p = settings[slots, : Setting.MIN_P + 1, None].unbind(1)
    ordered = without_nan(logits).sort(descending=True).values
    kth = ordered.gather(1, (top_k.long() - 1) % logits.shape[1])
    weights = ((ordered - ordered[:, :1]) * inverse_temperature).exp() * (ordered >= kth)
    mass = weights.double().cumsum(1)
    kept = (ordered >= kth) & (weights >= min_p) & ((mass - weights < top_p * mass[:, -1:]) | (top_p == 1))
    return ordered.gather(1, (kept.sum(1, keepdim=True) - 1).clamp(min=0))[:, 0]
