"""Routes that change a running server: adapters as in vLLM, and all else as in SGLang."""

import asyncio
from collections.abc import Awaitable, Callable
from types import MappingProxyType
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException

from minisgl.checkpoint.adapter_files import read_adapter
from minisgl.checkpoint.new_checkpoint import open_new_checkpoint
from minisgl.core import EngineError, RequestError
from minisgl.core.changes import (
    MEMORY_PARTS,
    Continue,
    JoinTrainer,
    LeaveTrainers,
    LoadAdapter,
    LoadCheckpoint,
    MemoryPart,
    Pause,
    ReceiveTensors,
    Sleep,
    UnloadAdapter,
    UpdateWeights,
    Wake,
)
from minisgl.core.errors import refused_as_request
from minisgl.server.engine_client.client import EngineClient
from minisgl.server.http.bodies import parse, read_json
from minisgl.server.http.errors import describe

Name = Annotated[str, Meta(min_length=1, max_length=1024, pattern=r"^[^\x00-\x1f]*$")]
_GROUP = "weight_update_group"
_UNSUPPORTED = MappingProxyType({"load_format": ("auto", "safetensors")})


class UnloadAdapterBody(Struct):
    lora_name: Name


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: Name
    load_inplace: bool = False


class _UpdateBody(Struct, kw_only=True):
    weight_version: Name | int | None = None
    abort_all_requests: bool = False


class FromDiskBody(_UpdateBody, kw_only=True):
    model_path: Name


class FromGroupBody(_UpdateBody, kw_only=True):
    names: Annotated[list[str], Meta(min_length=1)]
    dtypes: list[str]
    shapes: list[list[Annotated[int, Meta(ge=0)]]]
    group_name: Name = _GROUP

    def __post_init__(self) -> None:
        if not len(self.names) == len(self.dtypes) == len(self.shapes):
            raise ValueError("names, dtypes and shapes must have the same length")


class JoinBody(Struct):
    master_address: Name
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1)]
    world_size: Annotated[int, Meta(le=2**16)]
    group_name: Name = _GROUP
    backend: Literal["nccl", "gloo"] = "nccl"


class PauseBody(Struct):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class ContinueBody(Struct):
    pass


class MemoryBody(Struct):
    tags: list[Literal["weights", "kv_cache", "cuda_graph"]] | None = None

    def parts(self) -> frozenset[MemoryPart]:
        """SGLang's trainers also name the CUDA graphs, which stay where they are."""
        return frozenset(part for part in MEMORY_PARTS if not self.tags or part in self.tags)


class AbortBody(Struct):
    rid: str = ""
    abort_all: bool = False


class _Updates:
    """Each method makes one route's change, and returns its message."""

    def __init__(self, client: EngineClient) -> None:
        self.client, self.config = client, client.config

    async def read(self, request: Request, body_type: type[Struct]) -> Struct:
        try:
            return parse(await read_json(request), body_type, _UNSUPPORTED)
        except (RequestError, HTTPException):
            if body_type is FromGroupBody:  # the trainer may be broadcasting already
                await self.client.apply(LeaveTrainers())
            raise

    async def load_adapter(self, body: LoadAdapterBody) -> str:
        if not self.config.enable_lora:
            raise RequestError("adapters need --enable-lora")
        if body.lora_name in (*self.config.model_names, self.config.model_path):
            raise RequestError("lora_name is the base model's", "lora_name")
        with refused_as_request("lora_path"):
            adapter = await asyncio.to_thread(read_adapter, body.lora_path, self.config)
        await self.client.apply(LoadAdapter(body.lora_name, adapter, body.load_inplace))
        self.client.adapters[body.lora_name] = body.lora_path
        return f"the adapter {body.lora_name!r} is loaded"

    async def unload_adapter(self, body: UnloadAdapterBody) -> str:
        if body.lora_name not in self.client.adapters:
            raise HTTPException(404, f"no adapter {body.lora_name!r} is loaded")
        await self.client.apply(UnloadAdapter(body.lora_name))
        self.client.adapters.pop(body.lora_name, None)
        return f"the adapter {body.lora_name!r} is unloaded"

    async def from_disk(self, body: FromDiskBody) -> str:
        with refused_as_request("model_path"):
            new = await asyncio.to_thread(
                open_new_checkpoint, body.model_path, self.config, self.client.checkpoint
            )
        return await self._update(LoadCheckpoint(new), body)

    async def join(self, body: JoinBody) -> str:
        if body.rank_offset + (ranks := self.config.tensor_parallel_size) > body.world_size:
            raise RequestError(f"world_size has no room for {ranks} ranks from rank_offset on", "world_size")
        place = body.master_address, body.master_port, body.rank_offset, body.world_size
        await self.client.apply(JoinTrainer(*place, body.group_name, body.backend))
        return f"the workers have joined {body.group_name!r}"

    async def from_group(self, body: FromGroupBody) -> str:
        return await self._update(ReceiveTensors(body.names, body.dtypes, body.shapes, body.group_name), body)

    async def pause(self, body: PauseBody) -> str:
        await self.client.apply(Pause(preempts=body.mode == "retract"))
        if body.mode == "abort":
            self.client.abort(None)
        return "generation is paused"

    async def resume(self, body: ContinueBody) -> str:
        await self.client.apply(Continue())
        return "generation goes on"

    async def sleep(self, body: MemoryBody) -> str:
        await self.client.apply(Sleep(body.parts()))
        return "the memory is released"

    async def wake(self, body: MemoryBody) -> str:
        await self.client.apply(Wake(body.parts()))
        return "the memory is back"

    async def abort(self, body: AbortBody) -> str:
        if not body.rid and not body.abort_all:
            raise RequestError("give rid, or abort_all", "rid")
        return f"requests aborted: {self.client.abort(None if body.abort_all else body.rid)}"

    async def _update(self, source: LoadCheckpoint | ReceiveTensors, body: _UpdateBody) -> str:
        if body.abort_all_requests:
            self.client.abort(None)
        given = None if body.weight_version is None else str(body.weight_version)
        return f"the weights are now version {await self.client.apply(UpdateWeights(source, given))}"


ROUTES: MappingProxyType[str, tuple[type[Struct], Callable[..., Awaitable[str]]]] = MappingProxyType(
    {
        "/v1/load_lora_adapter": (LoadAdapterBody, _Updates.load_adapter),
        "/v1/unload_lora_adapter": (UnloadAdapterBody, _Updates.unload_adapter),
        "/update_weights_from_disk": (FromDiskBody, _Updates.from_disk),
        "/init_weights_update_group": (JoinBody, _Updates.join),
        "/update_weights_from_distributed": (FromGroupBody, _Updates.from_group),
        "/pause_generation": (PauseBody, _Updates.pause),
        "/continue_generation": (ContinueBody, _Updates.resume),
        "/release_memory_occupation": (MemoryBody, _Updates.sleep),
        "/resume_memory_occupation": (MemoryBody, _Updates.wake),
        "/abort_request": (AbortBody, _Updates.abort),
    }
)


def routes(client: EngineClient) -> APIRouter:
    router, updates = APIRouter(), _Updates(client)

    def add(path: str, body_type: type[Struct], change: Callable[..., Awaitable[str]]) -> None:
        @router.post(path, name=change.__name__)
        async def route(request: Request) -> Response:
            try:
                if not client.config.allow_runtime_updates:
                    raise HTTPException(403, "this route needs a server with --allow-runtime-updates")
                body = await updates.read(request, body_type)
                return JSONResponse({"success": True, "message": await change(updates, body)})
            except (RequestError, EngineError, HTTPException) as error:
                status, described = describe(error)
                return JSONResponse(
                    {"success": False, "message": described["error"]["message"]} | described, status
                )

    for path, (body_type, change) in ROUTES.items():
        add(path, body_type, change)
    return router
