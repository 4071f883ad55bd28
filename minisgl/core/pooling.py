"""Pooling models, which turn a whole prompt into a vector or a score, and generate nothing.

Such a prompt is an ordinary request with `max_tokens` 0. Its one output carries `pooled`: the vector, or the
one score, as float32 bytes.
"""

from typing import Literal

from msgspec import Struct

from minisgl.core.sampling_params import SamplingParams

Task = Literal["embed", "score"]
PoolingMode = Literal["cls", "mean", "last", "max", "mean_sqrt_len", "weighted_mean"]


class DenseSpec(Struct, frozen=True):
    """A linear layer after the pooling, as in sentence-transformers."""

    file: str  # safetensors, relative to the checkpoint's folder
    in_features: int
    out_features: int
    bias: bool
    activation: str  # the name of a class in torch.nn


class PoolingSpec(Struct, frozen=True, kw_only=True):
    """How a checkpoint makes its vector or its score."""

    task: Task
    modes: tuple[PoolingMode, ...] = ("last",)  # the results of several are concatenated
    include_prompt: bool = True  # whether the tokens of a prompt from `prompts` are pooled too
    dense: tuple[DenseSpec, ...] = ()
    normalise: bool = False  # to length 1
    dimensions: int | None = None  # vectors are cut to this size, unless a request names another
    prompts: dict[str, str] = {}  # prefixes for the text, by name, such as "query"
    default_prompt_name: str | None = None
    max_seq_length: int | None = None  # the longest text that the model is meant for
    lower_case: bool = False  # the text, before it is tokenized
    sigmoid: bool = True  # of a score; else it is the logit
    label_ids: tuple[int, ...] = ()  # a causal reranker's "no" and "yes"; its logit is their difference

    def output_size(self, hidden_size: int) -> int:
        if self.task == "score":
            return 1
        return self.dense[-1].out_features if self.dense else len(self.modes) * hidden_size


class PoolingParams(Struct, frozen=True):
    """Frontend to tokenizer: how to embed a submission's prompt, or with `query` to score it."""

    query: str | None = None
    prompt_name: str | None = None  # one of `PoolingSpec.prompts`
    instruction: str | None = None  # a prompt that is given in full
    max_tokens: int | None = None  # truncate to so many, or with -1 to the context; None refuses a long text


class Segments(Struct, frozen=True, array_like=True):
    """Tokenizer to worker: the places in a prompt at which its tokens' roles change."""

    pooled_from: int = 0  # earlier tokens are left out of the pooling; see `PoolingSpec.include_prompt`
    second_from: int | None = None  # where a pair's token type ids turn from 0 to 1


def no_output() -> SamplingParams:
    """The sampling parameters of a request that ends with its prompt."""
    return SamplingParams(max_tokens=0, echo=True)  # a length of 0 is valid only beside `echo`
