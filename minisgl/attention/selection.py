"""From --attention-backend to backends that can run here, and a page size that all can read."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from minisgl.attention.backend import (
    AttentionBackend,
    AttentionShape,
    DenseLatentShape,
    LatentShape,
    MixerBackend,
)
from minisgl.attention.backend_pair import BackendPair
from minisgl.attention.dense_latent_backend import DenseLatentBackend
from minisgl.attention.flash_attn_backends import flash_attn_backend
from minisgl.attention.flashinfer_backend import FlashInferBackend
from minisgl.attention.invariant_backend import InvariantBackend
from minisgl.attention.latent_backend import LatentBackend, LatentKernels
from minisgl.attention.requirements import UnsupportedLayers, refuse
from minisgl.attention.torch_backend import TorchBackend
from minisgl.attention.triton_backend import TritonBackend
from minisgl.attention.trtllm_backend import TrtllmBackend
from minisgl.config import Config
from minisgl.core import StartupError

logger = logging.getLogger(__name__)

_FAST_PAGE_SIZE = 16


def choose_mixer_backends(
    config: Config, shapes: Sequence[AttentionShape | LatentShape]
) -> list[MixerBackend[Any]]:
    """Returns a backend for each of `shapes`, the same one for equal shapes, and all with one page size."""
    backends = {shape: choose_mixer_backend(config, shape) for shape in dict.fromkeys(shapes)}
    for page_size in [backend.page_size for backend in backends.values()]:
        if all(backend.can_read(page_size) for backend in backends.values()):
            break
    else:
        refuse(config.attention_backend, "has no page size that suits all of this model's layers")
    for backend in backends.values():
        backend.page_size = page_size
    return [backends[shape] for shape in shapes]


def choose_mixer_backend(config: Config, shape: AttentionShape | LatentShape) -> MixerBackend[Any]:
    if isinstance(shape, LatentShape):
        return _choose_latent_backend(config, shape)
    return choose_backends(config, shape)


def choose_backends(config: Config, shape: AttentionShape) -> BackendPair:
    for_prefill, for_decode = config.attention_backends
    if config.deterministic:
        return _invariant_backends(config, shape)
    prefill = _make_backend(for_prefill, shape, does_prefill=True)
    decode = prefill if for_decode == for_prefill else _make_backend(for_decode, shape, does_prefill=False)

    wanted = _wanted_page_size(config)
    page_size = decode.page_size_for(prefill.page_size_for(wanted, decoding=False), decoding=True)
    if prefill.page_size_for(page_size, decoding=False) != page_size:
        refuse(config.attention_backend, "has no page size that both of its backends can read")
    if page_size != wanted:
        logger.warning("The attention backend needs pages of %d tokens, not %d", page_size, wanted)
    bidirectional = prefill if isinstance(prefill, TorchBackend) else TritonBackend(shape)
    return BackendPair(prefill, decode, page_size, bidirectional)


def _invariant_backends(config: Config, shape: AttentionShape) -> BackendPair:
    backend = InvariantBackend(shape)
    if not {"auto", backend.name}.issuperset(config.attention_backends):
        refuse(config.attention_backend, "can't keep the promise of --deterministic")
    return BackendPair(backend, backend, _wanted_page_size(config), backend)


def _choose_latent_backend(config: Config, shape: LatentShape) -> LatentKernels[Any]:
    if config.deterministic:
        raise StartupError("--deterministic can't keep its promise with this model's latent attention")
    size = _wanted_page_size(config)
    backend = (
        DenseLatentBackend(shape, size) if isinstance(shape, DenseLatentShape) else LatentBackend(shape, size)
    )
    for name in config.attention_backends:
        if name not in ("auto", backend.library):
            refuse(name, "can't read this model's latent cache")
    return backend


def _wanted_page_size(config: Config) -> int:
    """--page-size, or else the fast size, or its largest factor that keeps --num-pages tokens exactly."""
    return config.page_size or math.gcd(_FAST_PAGE_SIZE, config.num_pages or 0)


def _make_backend(name: str, shape: AttentionShape, does_prefill: bool) -> AttentionBackend:
    if shape.fp8_cache and name not in ("auto", "triton", "torch"):
        refuse(name, "can't read an FP8 cache")
    if name == "torch" or (name == "auto" and shape.device.type == "cpu"):
        return TorchBackend(shape)
    if shape.device.type == "cpu":
        raise StartupError(f"--attention-backend {name} needs a CUDA GPU; on a CPU it takes auto or torch")
    try:
        match name:
            case "fa":
                return flash_attn_backend(shape)
            case "fi":
                return FlashInferBackend(shape)
            case "trtllm":
                return TrtllmBackend(shape, does_prefill)
    except UnsupportedLayers as reason:
        logger.warning("Triton runs the layers that --attention-backend %s can't: %s", name, reason)
    return TritonBackend(shape)
