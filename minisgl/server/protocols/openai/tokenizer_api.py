"""/tokenize, /detokenize and /tokenizer_info, as in vLLM's OpenAI-compatible server."""

from types import MappingProxyType
from typing import Any

import msgspec
from fastapi import APIRouter, Response

from minisgl.core import RequestError, SamplingParams
from minisgl.core.messages import Chat, Submission
from minisgl.core.queries import DescribeTokenizer, Detokenize, Tokenize
from minisgl.core.tools import tool_offer
from minisgl.media.parts import ImageParts
from minisgl.server.engine_client.client import EngineClient
from minisgl.server.http.bodies import json_route, parse
from minisgl.server.protocols.common.images import refuse_processor_settings
from minisgl.server.protocols.common.reply import TokenizerReply
from minisgl.server.protocols.openai.chat_fields import as_function, for_template

_UNSUPPORTED = MappingProxyType({"chat_template": (), "return_token_strs": (False,)})


class TokenizeBody(msgspec.Struct):
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] = []
    add_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def submission(self, max_images: int) -> Submission:
        prompt: str | Chat
        if self.prompt is not None and self.messages is None:
            prompt, field = self.prompt, "prompt"
        elif self.messages is not None and self.prompt is None:
            options = self.chat_template_kwargs, self.add_generation_prompt, self.continue_final_message
            images = ImageParts(max_images)
            marked = images.mark(self.messages, "messages")
            messages = [for_template(message, index) for index, message in enumerate(marked)]
            offer = tool_offer([as_function(tool) for tool in self.tools])
            prompt, field = Chat(messages, *options, offer, images=images.files), "messages"
        else:
            raise RequestError("give exactly one of prompt and messages", "prompt")
        return Submission(prompt, SamplingParams(), field, add_special_tokens=self.add_special_tokens)


class DetokenizeBody(msgspec.Struct):
    tokens: list[int]
    skip_special_tokens: bool = False


def routes(client: EngineClient) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize")
    @json_route
    def tokenize(fields: Any) -> Response:
        body = parse(fields, TokenizeBody, _UNSUPPORTED)
        refuse_processor_settings(fields, client.max_images)
        return TokenizerReply(
            client,
            Tokenize(body.submission(client.max_images)),
            lambda tokens: {"tokens": tokens, "count": len(tokens), "max_model_len": client.max_seq_len},
        )

    @router.post("/detokenize")
    @json_route
    def detokenize(fields: Any) -> Response:
        body = parse(fields, DetokenizeBody, {})
        question = Detokenize(body.tokens, body.skip_special_tokens)
        return TokenizerReply(client, question, lambda text: {"prompt": text})

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, str | None]:
        return await client.ask(DescribeTokenizer())

    return router
