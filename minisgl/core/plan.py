"""What the scheduler and a worker say to each other."""

from msgspec import Struct
from msgspec.structs import replace

from minisgl.core.cdiv import cdiv
from minisgl.core.images import ImageLimits, ImageWork, PromptImage
from minisgl.core.logprob import Logprob
from minisgl.core.messages import Request
from minisgl.core.pooling import PoolingOptions
from minisgl.core.sampling_params import SamplingParams

MAX_SHARED_PREFIXES = 8  # in one step
MAX_ROW_SNAPSHOTS = 3  # of a recurrent state, in a step; it also caps a hybrid's draft tokens
MAX_DRAFTING_REQUESTS = 16  # with more running requests, the device has no compute to spare for draft tokens
# Stand-ins for a token id:
NEWEST = -1  # in a plan: the token that the slot sampled last, which only the device may know yet
REJECTED = -1  # in a result: the row follows a rejected draft token
NO_TOKEN = -2  # in a result: the row's logits are all NaN


class Capacity(Struct, frozen=True):
    """The limits that the worker's memory plan sets for the scheduler."""

    num_pages: int  # the KV budget: pages for each cache group, on average. They share a pool of `pool_size`
    page_size: int
    num_slots: int  # sequences that can run at once
    max_seq_len: int  # never more than the pool holds
    max_prefill_tokens: int  # prompt tokens in one step
    max_mixed_step_tokens: int  # all tokens of a step that has decode rows: it bounds inter-token latency
    # For speculation. Costs are rough fractions of a plain step's time.
    max_draft_tokens: int = 0  # in one step
    max_request_draft_tokens: int = 0  # of one request in a step
    row_cost: float = 0.0  # of one more decode row
    draft_cost: float = 0.0  # of one step of the drafter
    overlaps_drafts: bool = False  # a step may be planned before the last one's accepted lengths are known
    key_shift: int = 0  # 1 where a drafter's KV at a position also depends on the next token
    windows: tuple[int | None, ...] = (None,)  # each cache group's sliding window; None is full attention
    num_states: int = 0  # blocks for a hybrid model's recurrent states; more than `num_slots`
    whole_prompts: bool = False  # no chunks and no cached prefixes; `max_prefill_tokens` holds any prompt
    images: ImageLimits | None = None  # if there is a vision tower
    max_adapters: int = 0  # different LoRA adapters among the running sequences

    @property
    def pool_size(self) -> int:
        """How many pages there are. Each holds the KV of one cache group's layers."""
        return self.num_pages * len(self.windows)

    @property
    def max_step_tokens(self) -> int:
        return self.max_prefill_tokens + self.min_chunk_tokens - 1 + self.num_slots + self.max_draft_tokens

    @property
    def min_chunk_tokens(self) -> int:
        """How long a chunk may have to be, whatever the step's budget: a bidirectional image runs whole."""
        return self.images.max_tokens if self.images and self.images.bidirectional else 1


class WorkersReady(Struct, tag=True):
    capacity: Capacity
    memory_plan: dict[str, int]
    chosen_flags: dict[str, str | int]  # the values that "auto" flags took on this device


class Join(Struct):
    """A sequence that joins the batch in this step, with what the sampler must know of it."""

    slot: int
    params: SamplingParams
    noise_key: int  # seeds its Gumbel noise
    stop_ids: frozenset[int]
    num_prompt_tokens: int
    history: list[int]  # prompt and output so far; sent only where a penalty needs them
    pooling: PoolingOptions | None = None
    images: tuple[PromptImage, ...] = ()  # all of the prompt's, cached or not, without their inputs
    adapter: str = ""  # a LoRA adapter's digest

    @classmethod
    def of(cls, slot: int, request: Request, tokens: list[int]) -> "Join":
        return cls(
            slot,
            request.params,
            request.noise_key,
            request.stop_ids,
            num_prompt_tokens=len(request.prompt),
            history=list(tokens) if request.params.has_penalties else [],
            pooling=request.pooling,
            images=tuple(replace(image, inputs={}) for image in request.images),
            adapter=request.adapter,
        )


class PageWrite(Struct, array_like=True):
    """New entries in one slot's row of a cache group's page table, from index `start` on."""

    group: int
    slot: int
    start: int
    pages: list[int]


class StateWrite(Struct, array_like=True):
    """The block of a slot's recurrent state, and the snapshots that its prefill row takes in this step."""

    slot: int
    block: int
    snapshots: list[tuple[int, int]]  # a length, and the block for the state after that many tokens


class SharedPrefix(Struct):
    """Decode rows whose first `length` tokens are in the same pages, for cascade attention."""

    length: int
    rows: list[int]


class ScoredChunk(Struct):
    """A part of a prompt whose logprobs are wanted."""

    row: int
    next_tokens: list[int]  # what follows each of the row's tokens, as far as the prompt goes
    top: int  # how many of the likeliest tokens to report at each position


class StepPlan(Struct, tag=True):
    """One forward pass, as columns with an entry for each row.

    The first `num_decodes` rows each run the token that their slot sampled last, unless they have
    `draft_tokens`. The other rows take their tokens from `prompt_tokens`, in order.
    """

    slots: list[int] = []
    counts: list[int] = []  # tokens that the row computes in this step
    lengths: list[int] = []  # tokens that it has in the cache after this step
    prompt_tokens: list[int] = []
    num_decodes: int = 0
    num_sampled: int = 0  # rows after these are in mid-prompt, and yield no token
    joins: list[Join] = []
    page_writes: list[PageWrite] = []
    shared_prefixes: list[SharedPrefix] = []
    scored: list[ScoredChunk] = []
    # Empty, or each decode row's token: NEWEST in a slot's first row, and a draft token in each further one.
    # A drafter on the device overwrites those.
    draft_tokens: list[int] = []
    # The step before has draft tokens, and is still in flight. The decode rows' `lengths` count them all as
    # accepted, and the device subtracts those that were not.
    follows_drafts: bool = False
    next_tokens: list[int] = []  # the token after each row that is in mid-prompt, for a drafter
    awaits_masks: bool = False  # the worker samples only once this plan's `Masks` have come
    state_copies: list[tuple[int, int]] = []  # from block to block, in order, before the forward pass
    state_writes: list[StateWrite] = []
    images: ImageWork | None = None


class Masks(Struct, tag=True):
    """Token bitmasks for the constrained rows of a step: what their grammars and thinking budgets allow."""

    rows: list[int]
    bits: bytes  # for each of those rows, a bit for each token, in int32 words

    @staticmethod
    def bytes_per_row(vocab_size: int) -> int:
        return 4 * cdiv(vocab_size, 32)


class StepResult(Struct, tag=True):
    tokens: list[int]  # one for each sampled row
    logprobs: dict[int, Logprob] = {}  # of those tokens, by row, where they are wanted
    prompt_logprobs: list[list[Logprob]] = []  # for each scored chunk
    pooled: list[bytes] = []  # from a pooling model, for each sampled row; its token is then of no use


class Marker(Struct, tag=True):
    """A barrier: the worker sends it back once the plans before it have run."""

    id: int
