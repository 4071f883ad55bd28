"""The engine as a Python object, in the caller's process."""

import asyncio
import gc
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Self

import torch

from minisgl.checkpoint.adapter_files import first_adapters, read_adapter
from minisgl.checkpoint.checkpoint import open_checkpoint
from minisgl.checkpoint.generation_config import sampling_overrides
from minisgl.checkpoint.new_checkpoint import open_new_checkpoint
from minisgl.checkpoint.weights.tensor_files import NamedTensors, tensors_to_load
from minisgl.core import EngineError, RequestError, SamplingParams, StartupError
from minisgl.core.changes import (
    MEMORY_PARTS,
    Change,
    LoadAdapter,
    LoadCheckpoint,
    LoadTensors,
    Sleep,
    UnloadAdapter,
    UpdateWeights,
    Wake,
)
from minisgl.core.completion import Completion
from minisgl.core.errors import refused_as_request
from minisgl.core.inputs import (
    ParamsInput,
    PromptInput,
    is_one_prompt,
    read_memory_parts,
    read_params,
    read_pooling,
    read_prompt,
)
from minisgl.core.messages import (
    Chat,
    Rejected,
    Request,
    Submission,
)
from minisgl.core.output import Output, output_of
from minisgl.core.pooling import PoolingParams, floats_of, no_output
from minisgl.core.tools import tool_offer
from minisgl.distributed.group import Group
from minisgl.engine.engine import Engine, Executor
from minisgl.engine.grammars import Grammars
from minisgl.engine.worker_group import WorkerGroup
from minisgl.flags.keywords import parse_keywords
from minisgl.media.parts import ImageParts
from minisgl.offline import complete
from minisgl.text.detokenizer import Detokenizer
from minisgl.text.encoder import Encoder
from minisgl.text.tokenization.tokenizer import load_tokenizer
from minisgl.worker.selection import make_worker

Params = ParamsInput | Sequence[ParamsInput] | None
Lora = str | list[str | None] | None  # an adapter's name, for all prompts or for each
Conversation = Sequence[dict[str, Any]]


class LLM:
    """Offline inference. Keywords are the server's flags, with underscores. Threads' calls take turns."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        dtype: str | torch.dtype = "auto",
        *,
        model: str | os.PathLike[str] | None = None,
        **flags: Any,
    ) -> None:
        if (model_path is None) == (model is None):
            raise StartupError("LLM needs one model: as its first argument, as model_path or as model")
        model_path = model if model_path is None else model_path
        self.config = parse_keywords(
            {"model_path": model_path, "dtype": str(dtype).removeprefix("torch."), **flags}
        )
        if self.config.dry_run:
            raise StartupError("dry_run is for the command line: minisgl MODEL --dry-run")
        self._checkpoint = checkpoint = open_checkpoint(self.config)
        adapters = first_adapters(self.config)
        self.tokenizer = load_tokenizer(checkpoint)
        self._encoder = Encoder(self.tokenizer, self.config, checkpoint)
        self._max_images = self.config.max_images if checkpoint.spec.vision else 0
        self._detokenizer = Detokenizer(self.tokenizer)
        self._stop_ranks: Callable[[], object] = lambda: None
        self._has_ranks = self.config.tensor_parallel_size > 1 or self.config.executor != "local"
        if not self._has_ranks:
            executor: Executor = make_worker(self.config, checkpoint, Group())
        else:
            executor = ranks = WorkerGroup(self.config, checkpoint)
            self._stop_ranks = weakref.finalize(self, ranks.close)
            ranks.wait_until_ready()
        self._engine: Engine | None = self._new_engine(executor)
        self._engine.control.start_with(adapters, self._engine.scheduler, executor.apply)
        self._ids = itertools.count()
        self._turn = threading.Lock()

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        lora: Lora = None,
        use_tqdm: bool | None = None,
    ) -> list[Output]:
        """An output for each prompt, in order; with `n` above 1, a prompt's choices follow one another."""
        several: Any = [prompts] if is_one_prompt(prompts) else prompts
        return self._run(list(several), sampling_params, "prompt", use_tqdm, lora)

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tools: list[dict[str, Any]] | None = None,
        tool_choice: str | dict[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        *,
        lora: Lora = None,
        use_tqdm: bool | None = None,
    ) -> list[Output]:
        """As `generate`, for lists of messages. Messages, images and tools are in OpenAI's format."""
        offer = tool_offer(tools, tool_choice, parallel_tool_calls)
        several: Any = (
            [conversations] if conversations and isinstance(conversations[0], dict) else conversations
        )
        chats = []
        for index, messages in enumerate(several):
            try:
                chats.append(self._with_images(Chat(list(messages), chat_template_kwargs or {}, tools=offer)))
            except RequestError as error:
                raise _refusal(str(error), error.param, index, len(several)) from None
        return self._run(chats, sampling_params, "messages", use_tqdm, lora)

    def embed(
        self,
        texts: PromptInput | Sequence[PromptInput],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool | None = None,
    ) -> list[list[float]]:
        """A vector for each text or list of token ids, in order. The keywords are those of /v1/embeddings."""
        several: Any = [texts] if is_one_prompt(texts) else texts
        pooling = PoolingParams(None, prompt_name, instruction, dimensions, truncate_prompt_tokens)
        return self._pool(list(several), pooling, "texts", use_tqdm)

    def score(
        self,
        query: str,
        documents: str | Sequence[str],
        *,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool | None = None,
    ) -> list[float]:
        """A reranker's score for each document, in order."""
        documents = [documents] if isinstance(documents, str) else list(documents)
        if not all(isinstance(text, str) for text in (query, *documents)):
            raise RequestError("the query and each document must be a string", "documents")
        pooling = PoolingParams(query, None, instruction, None, truncate_prompt_tokens)
        return [score for (score,) in self._pool(documents, pooling, "documents", use_tqdm)]

    def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """Loads a PEFT adapter, from a folder or a hub id, in place of any other of that name."""
        with refused_as_request():
            adapter = read_adapter(os.fspath(path), self.config)
        self._apply(LoadAdapter(name, adapter, replaces=True))

    def unload_lora(self, name: str) -> None:
        self._apply(UnloadAdapter(name))

    def update_weights(
        self, weights: NamedTensors | str | os.PathLike[str], weight_version: str | None = None
    ) -> None:
        """Overwrites all weights from a folder, or any from tensors, named as in the checkpoint's files."""
        source: LoadCheckpoint | LoadTensors
        if isinstance(weights, str | os.PathLike):
            with refused_as_request():
                source = LoadCheckpoint(
                    open_new_checkpoint(os.fspath(weights), self.config, self._checkpoint)
                )
        else:
            source = tensors_to_load(weights, serialised=self._has_ranks)
        self._apply(UpdateWeights(source, None if weight_version is None else str(weight_version)))

    def sleep(self, level: int = 1) -> None:
        """Gives the GPU's memory back until `wake_up`. At either level, the host keeps the weights."""
        if level not in (1, 2):
            raise RequestError("level must be 1 or 2", "level")
        self._apply(Sleep(frozenset(MEMORY_PARTS)))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Takes all the memory again, or only that of "weights" or "kv_cache"."""
        self._apply(Wake(read_memory_parts(tags)))

    def close(self) -> None:
        """Free the weights and the KV cache, and end any worker processes."""
        with self._turn:
            self._engine = None
            self._stop_ranks()
        gc.collect()
        torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _new_engine(self, executor: Executor) -> Engine:
        return Engine(self.config, executor, Grammars(self._encoder.vocabulary), streams=False)

    @contextmanager
    def _own_turn(self) -> Iterator[Engine]:
        with self._turn:
            if (engine := self._engine) is None:
                raise EngineError("this LLM is closed")
            try:
                yield engine
            except EngineError:
                self._engine = None  # a rank has died, and the others would wait for it
                self._stop_ranks()
                raise
            except BaseException:
                # Ctrl-C can land in the middle of any update, so nothing of the scheduler is trusted.
                self._engine = self._new_engine(engine.executor)
                self._engine.control = engine.control
                self._engine.executor.drain()
                self._detokenizer.streams.clear()
                raise

    def _apply(self, change: Change) -> None:
        with self._own_turn() as engine:
            engine.control.apply(change, engine.scheduler, engine.executor.apply)

    def _with_images(self, chat: Chat) -> Chat:
        images = ImageParts(self._max_images)
        chat.messages, chat.images = images.mark(chat.messages, "messages"), images.files
        if any(file.url for file in chat.images):
            from minisgl.media.fetching import fetch_images

            with ThreadPoolExecutor(1) as thread:  # the caller's may run an event loop, as in a notebook
                chat.images = thread.submit(asyncio.run, fetch_images(chat.images, self.config)).result()
        return chat

    def _pool(
        self, texts: list[Any], pooling: PoolingParams, field: str, use_tqdm: bool | None
    ) -> list[list[float]]:
        results = self._results(texts, no_output(), field, use_tqdm, read_pooling(pooling))
        if error := next((completion.error for completion, _, _ in results if completion.error), None):
            raise EngineError(error)
        return [floats_of(completion.pooled) for completion, _, _ in results]

    def _run(
        self, prompts: list[Any], params: Params, field: str, use_tqdm: bool | None, lora: Lora
    ) -> list[Output]:
        return [output_of(*result) for result in self._results(prompts, params, field, use_tqdm, lora=lora)]

    def _results(
        self,
        prompts: list[Any],
        params: Params,
        field: str,
        use_tqdm: bool | None,
        pooling: PoolingParams | None = None,
        lora: Lora = None,
    ) -> list[tuple[Completion, Request, int]]:
        """What each choice has produced, with its request and its prompt's index."""
        if params is None or isinstance(params, SamplingParams | Mapping):
            params = [params or SamplingParams(**sampling_overrides(self.config))] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"{len(params)} sampling_params for {len(prompts)} prompts", "sampling_params")
        adapters = list(lora) if isinstance(lora, list | tuple) else [lora] * len(prompts)
        if len(adapters) != len(prompts) or not all(isinstance(one, str | None) for one in adapters):
            raise RequestError("lora takes an adapter's name, or a name or None for each prompt", "lora")
        requests: list[Request] = []
        prompt_indices: dict[int, int] = {}  # by request id
        for index, (prompt, given) in enumerate(zip(prompts, params, strict=True)):
            try:
                checked = read_params(given)
                ids = list(itertools.islice(self._ids, checked.n))
                requests += self._encoder.encode(
                    Submission(
                        read_prompt(prompt),
                        checked,
                        field,
                        ids=ids,
                        pooling=pooling,
                        adapter=adapters[index] or "",
                    )
                )
            except RequestError as error:
                raise _refusal(str(error), error.param, index, len(prompts)) from None
            prompt_indices |= dict.fromkeys(ids, index)

        with self._own_turn() as engine:
            result = complete(engine, self._detokenizer, requests, use_tqdm)
        if isinstance(result, Rejected):
            if result.transient:
                raise EngineError(result.message)
            raise _refusal(result.message, result.param, prompt_indices[result.id], len(prompts))
        return [
            (completion, request, prompt_indices[request.id])
            for completion, request in zip(result, requests, strict=True)
        ]


def _refusal(message: str, param: str | None, index: int, num_prompts: int) -> RequestError:
    return RequestError(f"at index {index}: {message}" if num_prompts > 1 else message, param)
