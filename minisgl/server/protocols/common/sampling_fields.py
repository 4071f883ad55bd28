"""The sampling fields that all protocols share, and their conversion to `SamplingParams`."""

from types import MappingProxyType
from typing import Annotated, Any

from msgspec import Meta, Struct

from minisgl.core import RequestError, SamplingParams
from minisgl.core.messages import Prompt
from minisgl.core.sampling_params import MAX_TOP_LOGPROBS

MAX_SEQUENCES = 4096  # prompts x n, in one request

CacheSalt = Annotated[str, Meta(max_length=256)]  # the prefix cache keeps it

# Other servers' fields that we refuse, each with its no-op values, which are accepted.
# A field that only tunes one of these needs no entry.
UNSUPPORTED_SAMPLING = MappingProxyType(
    {
        # vLLM
        "allowed_token_ids": (),
        "bad_words": ([],),
        "ec_transfer_params": ({},),
        "guided_grammar": ("",),
        "guided_whitespace_pattern": (),
        "kv_transfer_params": ({},),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "prompt_embeds": (),
        "repetition_detection": ({},),
        "return_prompt_text": (False,),
        "structural_tag": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
        "vllm_xargs": ({},),
        "watermarking": (False,),
        # SGLang
        "bootstrap_host": (),
        "custom_logit_processor": ("",),
        "custom_params": ({},),
        "ebnf": ("",),
        "return_cached_tokens_details": (False,),
        "return_hidden_states": (False,),
        "return_input_ids_in_sglext": (False,),
        "return_meta_info": (False,),
        "return_output_ids_in_sglext": (False,),
        "return_routed_experts": (False,),
        "return_sampling_mask": (False,),
        "return_spec_tokens_details": (False,),
        "separate_reasoning": (True,),
        "session_params": ({},),
        "stop_regex": ("", []),
        "stream_reasoning": (True,),
        "task": (),
        "watermark": ({}, {"enabled": False}),
        # llama.cpp
        "adaptive_target": (-1,),
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "grammar": ("",),
        "lora": ([],),
        "min_keep": (0, 1),
        "mirostat": (0,),
        "n_indent": (0,),
        "n_probs": (0,),
        "post_sampling_probs": (False,),
        "reasoning_format": ("auto", "deepseek"),
        "response_fields": ([],),
        "return_tokens": (False,),
        "samplers": (),
        "t_max_predict_ms": (0, -1),
        "tfs_z": (1,),
        "top_n_sigma": (0, -1),
        "typical_p": (1,),
        "xtc_probability": (0,),
    }
)
# Fields of /v1/chat/completions that the other chat protocols refuse, since they would be lost there.
CHAT_ONLY = MappingProxyType(
    {
        "add_generation_prompt": (True,),
        "chat_template": (),
        "continue_final_message": (False,),
        "input_ids": ([],),
        "max_completion_tokens": (),
        "no_stop_trim": (False,),
        "reasoning_effort": (),
        "return_token_ids": (False,),
    }
)


class SamplingFields(Struct, kw_only=True):
    """The base of every generating request's body. Each field means what it does in `SamplingParams`."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    thinking_token_budget: int | None = None

    def to_params(self, defaults: dict[str, Any], **synonyms: str) -> SamplingParams:
        """Build `SamplingParams` from `defaults` and the fields that were sent. Errors name the field.

        `synonyms` gives a protocol's own name for a parameter, which wins where both are sent.
        """
        sent_as = {name: name for name in SamplingFields.__struct_fields__}
        sent_as |= {name: field for name, field in synonyms.items() if getattr(self, field) is not None}
        given = {
            name: value for name, field in sent_as.items() if (value := getattr(self, field)) is not None
        }
        try:
            return SamplingParams(**{"temperature": 1.0, **defaults, **given})
        except RequestError as error:
            field = sent_as.get(str(error.param), str(error.param))
            raise RequestError(str(error).replace(str(error.param), field, 1), field) from None


def num_top_logprobs(count: int | None, field: str) -> int | None:
    """Validate a number of top logprobs, so that an error has the client's name for the field."""
    if count is not None and not 0 <= count <= MAX_TOP_LOGPROBS:
        raise RequestError(f"{field} must be an integer, from 0 to {MAX_TOP_LOGPROBS}; got {count}", field)
    return count


def split_prompts(given: str | list[Any], field: str, n: int) -> list[Prompt]:
    """Turn a string, a list of strings, token ids or lists of token ids into a list of prompts."""
    if isinstance(given, str) or all(isinstance(item, int) for item in given):
        return [given]
    if any(isinstance(item, int) for item in given):
        raise RequestError(f"{field} mixes token ids with whole prompts", field)
    if len(given) * n > MAX_SEQUENCES:
        raise RequestError(
            f"{field} has {len(given)} prompts; prompts x n may be at most {MAX_SEQUENCES}", field
        )
    return given
