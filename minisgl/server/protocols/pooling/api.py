"""/v1/embeddings, /v1/rerank and /score."""

import asyncio
import base64
import secrets
import time
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Response
from msgspec import Meta, Struct
from starlette.types import Receive, Scope, Send

from minisgl.core import RequestError
from minisgl.core.completion import Completion
from minisgl.core.messages import Submission
from minisgl.core.pooling import PoolingParams, floats_of, no_output, require_task
from minisgl.server.engine_client.client import EngineClient
from minisgl.server.http.bodies import json_route, parse
from minisgl.server.protocols.common.adapters import chosen_adapter
from minisgl.server.protocols.common.reply import WhileConnected
from minisgl.server.protocols.common.sampling_fields import CacheSalt

MAX_INPUTS = 2048  # as at OpenAI
_MAX_REPEATED_CHARACTERS = 2**26  # a query is sent and tokenized again for each document
_UNSUPPORTED = MappingProxyType(
    {
        "add_special_tokens": (True,),
        "truncation_side": ("right",),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "rank_fields": ([], ["text"]),
        **dict.fromkeys(("messages", "normalize", "use_activation", "activation", "raw_scores"), ()),
        **dict.fromkeys(("max_chunks_per_doc", "max_tokens_per_query", "chat_template_kwargs", "task"), ()),
    }
)
Positive = Annotated[int, Meta(ge=1)]


class _Body(Struct, kw_only=True):
    truncate_prompt_tokens: int | None = None
    prompt_name: str | None = None
    instruction: str | None = None
    cache_salt: CacheSalt = ""

    def submissions(
        self, items: Sequence[tuple[Any, str | None]], field: str, **options: Any
    ) -> list[Submission]:
        """Each item is a text or token ids, and the query to score it against, if any."""
        if not 0 < len(items) <= MAX_INPUTS:
            raise RequestError(f"{field} has {len(items)} items, and may have from 1 to {MAX_INPUTS}", field)
        if (
            sum(len(query or "") + len(self.instruction or "") for _, query in items)
            > _MAX_REPEATED_CHARACTERS
        ):
            raise RequestError(
                f"the query or instruction is too long for {len(items)} items; send fewer", field
            )
        params = no_output()
        options |= {"instruction": self.instruction, "truncate_prompt_tokens": self.truncate_prompt_tokens}
        options.setdefault("prompt_name", self.prompt_name)
        return [
            Submission(
                given,
                params,
                f"{field}[{index}]" if len(items) > 1 else field,
                self.cache_salt,
                pooling=PoolingParams(query, **options),
            )
            for index, (given, query) in enumerate(items)
        ]


class EmbeddingsBody(_Body, kw_only=True):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    input_type: str | None = None  # other servers' name for `prompt_name`


class Document(Struct):
    text: str


class RerankBody(_Body, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0 is all, as in vLLM
    return_documents: bool = True
    max_tokens_per_doc: Positive | None = None


class ScoreBody(_Body, kw_only=True):
    """One query for all documents, or one for each. vLLM has had two names for each."""

    text_1: str | list[str] | None = None
    text_2: str | list[str] | None = None
    queries: str | list[str] | None = None
    documents: str | list[str] | None = None

    def pairs(self) -> tuple[list[tuple[str, str]], str]:
        """Each document with its query, and the documents' field."""
        is_old = self.queries is None and self.documents is None
        given, field = (
            ((self.text_1, self.text_2), "text_2")
            if is_old
            else ((self.queries, self.documents), "documents")
        )
        queries, documents = ([one] if isinstance(one, str) else one or [] for one in given)
        queries = queries * len(documents) if len(queries) == 1 else queries
        if len(queries) != len(documents):
            raise RequestError("give one query in text_1 or queries, or one for each document", field)
        return list(zip(documents, queries, strict=True)), field


class _PooledReply(WhileConnected):
    def __init__(
        self,
        client: EngineClient,
        submissions: list[Submission],
        to_body: Callable[[list[Completion]], dict[str, Any]],
    ) -> None:
        super().__init__()
        self.client, self.submissions, self.to_body = client, submissions, to_body

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self.client.generate(self.submissions) as generation:
            scope["generation"] = generation  # for the request's log line
            await generation.finished()
            results = generation.completions
            tokens = sum(one.num_prompt_tokens for one in results)
            common = {
                "id": secrets.token_hex(16),
                "created": int(time.time()),
                "model": self.client.model_name,
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            }
            # In a thread, since two thousand vectors take a while to spell out.
            body = common | await asyncio.to_thread(self.to_body, results)
            await Response(msgspec.json.encode(body), media_type="application/json")(scope, receive, send)


def routes(client: EngineClient) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/embeddings")
    @json_route
    def embeddings(fields: Any) -> Response:
        require_task(client.pooling, "embed")
        body = parse(fields, EmbeddingsBody, _UNSUPPORTED)
        _refuse_adapters(client, fields)
        are_ids = [isinstance(item, int) for item in body.input] if isinstance(body.input, list) else [True]
        if any(are_ids) and not all(are_ids):
            raise RequestError("input mixes token ids with whole inputs", "input")
        inputs: Any = [body.input] if any(are_ids) else body.input
        options = {"dimensions": body.dimensions, "prompt_name": body.prompt_name or body.input_type}

        def to_body(results: list[Completion]) -> dict[str, Any]:
            spell = _as_base64 if body.encoding_format == "base64" else _as_floats
            data = [
                {"object": "embedding", "index": index, "embedding": spell(one.pooled)}
                for index, one in enumerate(results)
            ]
            return {"object": "list", "data": data}

        return _PooledReply(
            client, body.submissions([(one, None) for one in inputs], "input", **options), to_body
        )

    @router.post("/rerank")
    @router.post("/v2/rerank")
    @router.post("/v1/rerank")
    @json_route
    def rerank(fields: Any) -> Response:
        require_task(client.pooling, "score")
        body = parse(fields, RerankBody, _UNSUPPORTED)
        _refuse_adapters(client, fields)
        texts = [one if isinstance(one, str) else one.text for one in body.documents]

        def to_body(results: list[Completion]) -> dict[str, Any]:
            scores = [floats_of(one.pooled)[0] for one in results]
            best_first = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n or None]
            return {
                "results": [
                    {"index": index, "relevance_score": scores[index]}
                    | ({"document": {"text": texts[index]}} if body.return_documents else {})
                    for index in best_first
                ]
            }

        pairs = [(text, body.query) for text in texts]
        return _PooledReply(
            client, body.submissions(pairs, "documents", max_document_tokens=body.max_tokens_per_doc), to_body
        )

    @router.post("/v1/score")
    @router.post("/score")
    @json_route
    def score(fields: Any) -> Response:
        require_task(client.pooling, "score")
        body = parse(fields, ScoreBody, _UNSUPPORTED | {"max_tokens_per_doc": ()})
        _refuse_adapters(client, fields)

        def to_body(results: list[Completion]) -> dict[str, Any]:
            data = [
                {"object": "score", "index": index, "score": floats_of(one.pooled)[0]}
                for index, one in enumerate(results)
            ]
            return {"object": "list", "data": data}

        return _PooledReply(client, body.submissions(*body.pairs()), to_body)

    return router


def _refuse_adapters(client: EngineClient, fields: dict[str, Any]) -> None:
    if chosen_adapter(client, fields):
        raise RequestError("adapters only generate; this route takes the base model", "model")


def _as_base64(pooled: bytes) -> str:
    return base64.b64encode(pooled).decode()


def _as_floats(pooled: bytes) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(floats_of(pooled)))
