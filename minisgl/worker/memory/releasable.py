"""GPU memory that sleep gives back to the driver, while its tensors keep their addresses.

CUDA graphs hold those addresses, so they need no second capture. CUDA's virtual memory calls allow this:
a range of addresses is reserved once, and physical memory is mapped into it and out again.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from minisgl.core.cdiv import cdiv

_ALIGNMENT = 512  # bytes, as in PyTorch's allocator
_HOST_CHUNK = 2**28  # PyTorch rounds pinned memory up to a power of two, so the host's copy is in pieces


class ReleasableMemory(TorchFunctionMode):
    """In a `with` block, it holds what `torch.empty` and `torch.zeros` make on a GPU. On a CPU it is inert.

    The memory is freed once this object and all those tensors have gone.
    """

    def __init__(self, device: torch.device, keeps_contents: bool) -> None:
        """With `keeps_contents`, a copy waits in host memory. Otherwise the tensors come back as zeros."""
        super().__init__()
        self.keeps_contents, self.nbytes, self.is_released = keeps_contents, 0, False
        self._range = _AddressRange(device) if device.type == "cuda" else None
        self._on_host: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (self._range and func in (torch.empty, torch.zeros)):
            return func(*args, **kwargs)
        like = torch.empty(*args, **dict[str, Any](kwargs, device="meta"))
        if kwargs.get("device") != self._range.device or not like.nbytes:
            return func(*args, **kwargs)
        start, self.nbytes = self.nbytes, self.nbytes + cdiv(like.nbytes, _ALIGNMENT) * _ALIGNMENT
        self._range.map_up_to(self.nbytes)
        tensor = self._range.bytes_at(start, like.nbytes).view(like.dtype).view(like.shape)
        return tensor.zero_() if func is torch.zeros else tensor

    def release(self) -> None:
        if self._range and self.nbytes and not self.is_released:
            if self.keeps_contents:
                chunks = self._range.bytes_at(0, self.nbytes).split(_HOST_CHUNK)
                self._on_host = [chunk.to("cpu", non_blocking=True) for chunk in chunks]
            self.is_released = True
            self._range.unmap()

    def restore(self) -> None:
        """Raises torch.OutOfMemoryError if there is no room. It can then be called again."""
        if self._range and self.is_released:
            self._range.map_up_to(self.nbytes)
            memory = self._range.bytes_at(0, self.nbytes)
            if self.keeps_contents:
                for chunk, saved in zip(memory.split(_HOST_CHUNK), self._on_host, strict=True):
                    chunk.copy_(saved, non_blocking=True)
            else:
                memory.zero_()
            self.is_released, self._on_host = False, []


class _AddressRange:
    """A reserved range of virtual addresses, as large as the GPU's memory. Only its first part is mapped."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._mappings = device, list[tuple[int, int]]()  # each one's address and size
        driver = _driver()
        self._properties = properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = device.index
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        total = torch.cuda.mem_get_info(device)[1]  # which also makes the context
        self._page = _checked(driver.cuMemGetAllocationGranularity(properties, recommended))
        self._size = cdiv(total, self._page) * self._page
        self.address = int(_checked(driver.cuMemAddressReserve(self._size, 0, 0, 0)))
        weakref.finalize(self, _free, device, self._mappings, self.address, self._size).atexit = False

    def map_up_to(self, end: int) -> None:
        driver, mapped = _driver(), sum(size for _, size in self._mappings)
        address, size = self.address + mapped, cdiv(end - mapped, self._page) * self._page
        if size <= 0:
            return
        if size > (free := torch.cuda.mem_get_info(self.device)[0]):
            raise torch.OutOfMemoryError(
                f"{size / 2**30:.2f} GiB are needed on {self.device}, and {free / 2**30:.2f} are free"
            )
        handle = _checked(driver.cuMemCreate(size, self._properties, 0))
        try:
            _checked(driver.cuMemMap(address, size, 0, handle, 0))
        finally:
            _checked(driver.cuMemRelease(handle))  # the mapping keeps the memory
        self._mappings.append((address, size))
        access = driver.CUmemAccessDesc()
        access.location = self._properties.location
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        _checked(driver.cuMemSetAccess(address, size, [access], 1))

    def unmap(self) -> None:
        _unmap(self.device, self._mappings)

    def bytes_at(self, start: int, count: int) -> Tensor:
        return torch.as_tensor(_Bytes(self, start, count), device=self.device)


class _Bytes:
    """Describes a part of a range to PyTorch, whose tensor then keeps the range alive."""

    def __init__(self, owner: _AddressRange, start: int, count: int) -> None:
        self.owner, data = owner, (owner.address + start, False)
        self.__cuda_array_interface__ = {"shape": (count,), "typestr": "|u1", "data": data, "version": 2}


def _unmap(device: torch.device, mappings: list[tuple[int, int]]) -> None:
    torch.cuda.synchronize(device)
    while mappings:
        _checked(_driver().cuMemUnmap(*mappings.pop()))


def _free(device: torch.device, mappings: list[tuple[int, int]], address: int, size: int) -> None:
    _unmap(device, mappings)
    _checked(_driver().cuMemAddressFree(address, size))


def _driver() -> Any:
    from cuda.bindings import driver  # it comes with torch's CUDA builds, and no others

    return driver


def _checked(returned: tuple[Any, ...]) -> Any:
    """Returns a driver call's result, if it has one."""
    if status := returned[0]:
        raise RuntimeError(f"the CUDA driver reports {status.name}")
    return returned[-1]
