"""A GPU's memory: from a pool in the order of a stream, or straight from a driver that has no pools."""

from typing import Any

from cuda.bindings import driver as cu

from nkern.cuda.runtime.driver import Context, beside_captures
from nkern.errors import DeviceError


def open_pool(context: Context, index: int, kept_bytes: int) -> Any:
    """One of our own, so that the default pool's settings stay as they are. None on some vGPUs and on Windows' TCC."""
    if not context.attribute("MEMORY_POOLS_SUPPORTED"):
        return None
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type, properties.location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, index
    pool = context.call(cu.cuMemPoolCreate, properties)
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    context.call(cu.cuMemPoolSetAttribute, pool, threshold, cu.cuuint64_t(kept_bytes))
    return pool


def allocate(context: Context, pool: Any, nbytes: int, stream: int) -> tuple[object, int]:
    if pool is not None:
        address = int(context.call(cu.cuMemAllocFromPoolAsync, nbytes, pool, stream))
        return _Pooled(context, address, stream), address
    if context.attempt(cu.cuStreamIsCapturing, stream)[-1]:  # The graph would go on using the memory once it is freed.
        raise DeviceError("this GPU has no memory pools, so a CUDA graph cannot allocate; record with nk.capture")
    with beside_captures():
        address = int(context.call(cu.cuMemAlloc, nbytes))
    return _Unpooled(context, address), address


class _Pooled:
    """Goes back to the pool once its stream has done the work queued so far."""

    __slots__ = ("_address", "_context", "_stream")

    def __init__(self, context: Context, address: int, stream: int) -> None:
        self._context, self._address, self._stream = context, address, stream

    def __del__(self) -> None:
        self._context.release("cuMemFreeAsync", self._address, self._stream)


class _Unpooled:
    """Goes back to the driver, which first waits for the work on every stream."""

    def __init__(self, context: Context, address: int) -> None:
        self._context, self._address = context, address

    def __del__(self) -> None:
        if self._context.is_alive():
            with beside_captures():
                self._context.attempt(cu.cuMemFree, self._address)
