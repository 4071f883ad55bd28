"""A request on its way in, and the events that it causes on the way out.

Each choice of each prompt has an id of its own. An id yields either `Rejected`, or `Accepted` and then
output, of which exactly the last has a finish reason or is `Failed`. A bug can bring `Failed` at any point.
"""

from typing import Any, Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from minisgl.core.errors import EngineError, InternalError, PromptTooLongError, RequestError
from minisgl.core.images import ImageFile, PromptImage
from minisgl.core.logprob import Logprob
from minisgl.core.parser_settings import ParserSettings
from minisgl.core.pooling import PoolingOptions, PoolingParams
from minisgl.core.sampling_params import SamplingParams
from minisgl.core.tools import ToolCall, ToolOffer

FinishReason = Literal["stop", "length", "abort"]

MAX_COPIED_BYTES = 2**24  # limits what each choice copies, such as stops and grammar, summed over a request


SYSTEM_ROLES = ("system", "developer")  # the roles of messages that instruct the model


class Chat(Struct):
    messages: list[dict[str, Any]]
    template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: ToolOffer | None = None
    thinking_off_by_default: bool = False  # and not by the client's choice
    images: list[ImageFile] = []


Prompt = str | list[int] | Chat


class Submission(Struct, tag=True, omit_defaults=True):
    """Frontend to tokenizer: one prompt, with an id for each of its choices."""

    prompt: Prompt
    params: SamplingParams
    prompt_field: str = "prompt"  # what the client called the prompt, for errors
    cache_salt: str = ""
    add_special_tokens: bool | None = None  # by default for plain text; a chat template adds its own
    ids: list[int] = []  # filled in when it is sent
    grammar_field: str = ""  # what the client called the schema, regex or choice of `params`, for errors
    max_seq_len: int = 0  # filled in when it is sent; the KV cache may have capped the model's context
    return_prompt_ids: bool = False
    client: int = 0  # filled in when it is sent; see `Request.client`
    pooling: PoolingParams | None = None  # for a pooling model
    adapter: str = ""  # a LoRA adapter's name

    @property
    def list_field(self) -> str:
        """The field that holds all the request's prompts, where `prompt_field` has an index."""
        return self.prompt_field.partition("[")[0]


class Grammar(Struct, frozen=True):
    source: str  # as llguidance reads it
    field: str  # the request's field that it was made from, for errors


class ThinkingBudget(Struct, frozen=True):
    """How many tokens may come between the markers of a reply's reasoning."""

    num_tokens: int
    opening: str
    closing: str
    closing_id: int | None  # if that marker is one token
    is_open: bool  # the prompt has opened the reasoning


class Vocabulary(Struct):
    """Detokenizer to scheduler, once: what grammars are compiled against."""

    tokenizer_json: str | None  # in the format of the tokenizers library, if the tokenizer has one
    size: int
    eos_ids: list[int]


class Request(Struct, tag=True):
    """One sequence to generate."""

    id: int
    prompt: list[int]
    params: SamplingParams
    noise_key: int  # 64 bits, from the seed and the choice index
    stop_ids: frozenset[int]  # with the EOS ids, unless they are ignored
    prompt_field: str = "prompt"
    cache_salt: str = ""
    grammar: Grammar | None = None
    parser_settings: ParserSettings = ParserSettings()
    thinking_budget: ThinkingBudget | None = None
    client: int = 0  # for fair queueing: the first id of the HTTP request that it is part of
    pooling: PoolingOptions | None = None  # for a pooling model
    images: tuple[PromptImage, ...] = ()  # in the prompt's order
    adapter: str = ""  # a LoRA adapter's name, and once the request is queued, its digest


class Choices(Struct, tag=True):
    """Tokenizer to scheduler: the `n` requests of one prompt, which is sent and held only once."""

    first: Request
    noise_keys: dict[int, int]  # by request id; the requests differ in nothing else

    @classmethod
    def of(cls, requests: list[Request]) -> Self:
        return cls(requests[0], {request.id: request.noise_key for request in requests})

    def requests(self) -> list[Request]:
        return [replace(self.first, id=id, noise_key=key) for id, key in self.noise_keys.items()]


class Abort(Struct, tag=True):
    """Frontend or detokenizer to scheduler. Unknown ids are ignored."""

    id: int


class FlushCache(Struct, tag=True):
    """Frontend to scheduler: forget the cached prefixes that no request is using.

    Like any command that changes the engine's state, it is applied between steps and then acknowledged.
    """

    id: int = 0  # of the `Answer`


class Accepted(Struct, tag=True):
    """The request is in the waiting queue, and can no longer be refused. It has no slot yet."""

    id: int
    num_prompt_tokens: int
    params: SamplingParams
    parser_settings: ParserSettings = ParserSettings()
    num_image_bytes: int = 0

    @classmethod
    def of(cls, request: Request) -> Self:
        image_bytes = sum(image.num_bytes for image in request.images)
        return cls(request.id, len(request.prompt), request.params, request.parser_settings, image_bytes)


class Queued(Struct, tag=True):
    """Detokenizer to frontend: `Accepted`, less the fields that only the detokenizer needs."""

    id: int
    num_prompt_tokens: int
    prompt_ids: list[int] = []  # only if the client asked to see them
    num_image_bytes: int = 0


class Rejected(Struct, tag=True):
    id: int
    message: str
    param: str | None
    transient: bool = False  # the request is not at fault, and may succeed if it is sent again
    too_long: tuple[int, int] | None = None  # the prompt's tokens and the context's, if that is the reason

    @classmethod
    def of(cls, id: int, error: RequestError) -> Self:
        lengths = (error.tokens, error.context) if isinstance(error, PromptTooLongError) else None
        return cls(id, str(error), error.param, too_long=lengths)

    def error(self) -> RequestError | EngineError:
        if self.transient:
            return EngineError(self.message)
        if self.too_long:
            return PromptTooLongError(self.message, self.param, *self.too_long)
        return RequestError(self.message, self.param)


class Failed(Struct, tag=True):
    """The last event of an accepted request that the engine gave up on."""

    id: int
    message: str
    param: str | None = None  # the field at fault, if one is
    is_internal: bool = False
    transient: bool = False  # as in `Rejected`

    @classmethod
    def internally(cls, id: int) -> Self:
        return cls(id, str(InternalError()), is_internal=True)


class TokenOutput(Struct, tag=True, gc=False, omit_defaults=True):
    """Scheduler to detokenizer. With the reason "stop", the last token is the one that stopped it."""

    id: int
    token_ids: list[int]
    finish_reason: FinishReason | None
    num_cached_tokens: int
    logprobs: list[Logprob] | None = None  # one for each of `token_ids`
    prompt_logprobs: list[Logprob] | None = None  # all of them, with the first output
    pooled: bytes = b""  # a pooling model's vector or score, in float32
    weight_version: str = "0"


class TextOutput(Struct, tag=True, gc=False, omit_defaults=True):
    """Detokenizer to frontend. The model said `reasoning` first, then `text`, then `tool_calls`."""

    id: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    num_cached_tokens: int
    matched_stop: str | int | None = None
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] | None = None
    pooled: bytes = b""
    weight_version: str = "0"


class Ready(Struct, tag=True):
    """A child process to the frontend. The scheduler's also speaks for the workers."""

    max_seq_len: int | None = None


class Heartbeat(Struct, tag=True):
    """Tokenizer or detokenizer to frontend, once a second."""

    role: str
    index: int


class TokenizerDone(Struct, tag=True):
    """Tokenizer to frontend, after each message that it was sent."""

    index: int


class Started(Struct, tag=True):
    """Scheduler to frontend: these requests have left the queue. One that was preempted may come again."""

    ids: list[int]


class Totals(Struct):
    """The scheduler's counters, since its start."""

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0
    proposed_tokens: int = 0  # draft tokens
    accepted_tokens: int = 0


class Status(Struct, tag=True):
    """Scheduler to frontend: a few times a second, however long a step takes. The first precedes `Ready`."""

    num_running: int
    num_waiting: int
    kv_tokens_in_use: int  # held by requests, not merely cached
    kv_tokens: int
    totals: Totals
    worker_restarts: int
    recovering: bool  # the workers are being replaced; requests wait
    worker_pids: list[int]
    memory_plan: dict[str, int]  # bytes for each part, on one rank
    chosen_flags: dict[str, str | int] = {}
    outage: str = ""  # why requests fail until the weights are updated, if they do


SchedulerCommand = Request | Abort | FlushCache
SchedulerEvent = Accepted | Rejected | Failed | TokenOutput
TextEvent = Accepted | Rejected | Failed | TextOutput
FrontendEvent = Queued | Rejected | Failed | TextOutput
