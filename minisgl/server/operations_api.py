"""Routes for operators and routers: health, metrics, server info and cache flush, named as in SGLang."""

import dataclasses
from importlib import metadata
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client.exposition import choose_encoder

from minisgl.core.messages import Status
from minisgl.server.engine_client.client import EngineClient

_SECRET_FLAGS = frozenset({"api_key"})


def routes(client: EngineClient) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    @router.get("/health_generate")
    @router.head("/health", include_in_schema=False)  # `wget --spider` and some balancers send HEAD
    async def health() -> dict[str, str]:
        client.check_health()
        return {"status": "ok"}

    @router.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(client.metrics.registry), media_type=content_type)

    @router.get("/server_info")
    @router.get("/get_server_info")
    async def server_info() -> dict[str, Any]:
        status = await _latest_status(client)
        flags = dataclasses.asdict(client.config) | status.chosen_flags
        processes = client.children + [("worker", pid) for pid in status.worker_pids]
        return {
            "config": {name: value for name, value in flags.items() if name not in _SECRET_FLAGS},
            # sglang-router lists this name. Given `model_path` too, it would try to load the tokenizer.
            "served_model_name": client.model_name,
            "max_model_len": client.max_seq_len,
            "kv_tokens": status.kv_tokens,
            "memory_plan": status.memory_plan,
            "processes": [{"role": role, "pid": pid} for role, pid in processes],
        }

    @router.get("/get_load")
    async def load() -> list[dict[str, int]]:
        status = await _latest_status(client)
        return [  # SGLang has an entry for each of its schedulers
            {
                "num_reqs": status.num_running + status.num_waiting,
                "num_waiting_reqs": status.num_waiting,
                "num_tokens": status.kv_tokens_in_use,
            }
        ]

    @router.get("/model_info")
    @router.get("/get_model_info")
    async def model_info() -> dict[str, Any]:
        path = client.config.model_path
        generates = not client.pooling or client.pooling.generates
        return {
            "model_path": path,
            "tokenizer_path": client.config.tokenizer or path,
            "is_generation": generates,
        }

    @router.get("/version")
    async def version() -> dict[str, str]:
        return {"version": metadata.version("minisgl")}

    @router.get("/flush_cache")
    @router.post("/flush_cache")
    async def flush_cache() -> dict[str, str]:
        await client.flush_cache()
        return {"status": "ok"}

    return router


async def _latest_status(client: EngineClient) -> Status:
    await client.ready()
    assert client.status, "the scheduler reports before it is ready"
    return client.status
