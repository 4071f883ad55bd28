"""The routes for whoever runs the server: /health, /metrics, /server_info, /model_info and /flush_cache."""

import dataclasses
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client.exposition import choose_encoder

from minisgl.server.client import EngineClient

_SECRET_FLAGS = frozenset({"api_key"})


def routes(client: EngineClient) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    @router.head("/health", include_in_schema=False)  # `wget --spider` and some balancers send HEAD
    async def health() -> dict[str, str]:
        client.check_health()
        return {"status": "ok"}

    @router.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(client.metrics.registry), media_type=content_type)

    @router.get("/server_info")
    async def server_info() -> dict[str, Any]:
        await client.ready()
        status = client.status
        assert status, "the scheduler reports before it is ready"
        flags = dataclasses.asdict(client.config) | status.chosen_flags
        processes = client.children + [("worker", pid) for pid in status.worker_pids]
        return {
            "config": {name: value for name, value in flags.items() if name not in _SECRET_FLAGS},
            "max_model_len": client.max_seq_len,
            "kv_tokens": status.kv_tokens,
            "memory_plan": status.memory_plan,
            "processes": [{"role": role, "pid": pid} for role, pid in processes],
        }

    @router.get("/model_info")
    async def model_info() -> dict[str, Any]:
        path = client.config.model_path
        return {"model_path": path, "tokenizer_path": path, "is_generation": True}

    @router.post("/flush_cache")
    async def flush_cache() -> dict[str, str]:
        await client.flush_cache()
        return {"status": "ok"}

    return router
