"""Pooling models, which turn a whole prompt into a vector or a score.

Such a prompt is an ordinary request with `max_tokens` 0. Its one output carries `pooled`: the vector, or the
one score, as float32 bytes.
"""

from array import array
from typing import Literal

from msgspec import Struct

from minisgl.core.errors import RequestError
from minisgl.core.sampling_params import SamplingParams

Task = Literal["generate", "embed", "score"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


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
    size: int = 1  # of the result
    generates: bool = False  # a causal reranker is still a language model
    modes: tuple[PoolingMode, ...] = ("lasttoken",)  # the results of several are concatenated
    include_prompt: bool = True  # whether the tokens of a prompt from `prompts` are pooled too
    dense: tuple[DenseSpec, ...] = ()
    normalise: bool = False  # to length 1
    dimensions: int | None = None  # vectors are cut to this size, unless a request names another
    prompts: dict[str, str] = {}  # prefixes for the text, by name, such as "query"
    default_prompt_name: str | None = None
    lower_case: bool = False  # the text, before it is tokenized
    sigmoid: bool = True  # of a score; else it is the logit
    labels: tuple[str | int, ...] = ()  # a causal reranker's tokens for no and yes, as text or as ids


class PoolingParams(Struct, frozen=True):
    """Frontend to tokenizer: how to embed a submission's prompt, or with `query` to score it."""

    query: str | None = None
    prompt_name: str | None = None  # one of `PoolingSpec.prompts`
    instruction: str | None = None  # a prompt that is given in full
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None  # -1 is the context; None refuses a text beyond it
    max_document_tokens: int | None = None  # cuts a scored document alone, and allows truncation

    @property
    def may_truncate(self) -> bool:
        return self.truncate_prompt_tokens is not None or self.max_document_tokens is not None


class PoolingOptions(Struct, frozen=True, array_like=True):
    """Tokenizer to worker: what pooling must know of one prompt."""

    pooled_from: int = 0  # earlier tokens are left out; see `PoolingSpec.include_prompt`
    second_from: int | None = None  # where a pair's token type ids turn from 0 to 1
    label_ids: tuple[int, ...] = ()  # the score's logit is the second one's less the first one's
    dimensions: int | None = None


def require_task(spec: PoolingSpec | None, task: Task) -> None:
    """Refuses a request that the loaded model can't serve, and says which kind of model can."""
    loaded = spec.task if spec else "generate"
    if task != loaded and not (task == "generate" and spec and spec.generates):
        kinds = {
            "generate": "a model that generates text",
            "embed": "an embedding model",
            "score": "a reranker",
        }
        raise RequestError(f"this needs {kinds[task]}, but {kinds[loaded]} is loaded (see --task)", "model")


def no_output() -> SamplingParams:
    """The sampling parameters of a request that ends with its prompt."""
    return SamplingParams(max_tokens=0, echo=True, temperature=0)  # a length of 0 is valid only beside `echo`


def floats_of(pooled: bytes) -> list[float]:
    return array("f", pooled).tolist()
