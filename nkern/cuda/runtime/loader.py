"""Compiled kernels on a GPU: from the disk cache or the compiler, and launched on raw addresses."""

import functools
import importlib.metadata
import threading
from typing import Any

from cuda.bindings import driver as cu

from nkern.core import cache, process
from nkern.core.device import Launch, Words
from nkern.cuda.params.hardware import PORTABLE_CLUSTER, has_pdl
from nkern.cuda.runtime import packages
from nkern.cuda.runtime.driver import Context, beside_captures, check
from nkern.cuda.runtime.kernel import Block, TensorMap
from nkern.cuda.runtime.parameters import Parameters
from nkern.ir.plan import Plan
from nkern.jit.arguments import Arguments, Signature

_COMPILERS = ("numba", "numba-cuda", "cuda-bindings", "nvidia-nvvm", "nvidia-cuda-nvcc-cu12")
_MOST_BLOCKS = 2**31 - 1
_USUAL_SHARED_BYTES = 48 << 10

Source = tuple[Signature, int, int, int]
"""The arguments of `compiler.to_ptx`."""


@process.compile_lock()
def machine_code(source: Source, architecture: int) -> bytes:
    path = cache.entry("cuda", source[0].modules("nkern.cuda"), _compiler_versions(), source, architecture)
    code = cache.load(path)
    if code is None:
        compiler = packages.compiler()  # Importing Numba takes longer than loading many kernels.
        code = compiler.to_image(compiler.to_ptx(*source), architecture)
        cache.save(path, code)
    return code


@functools.cache
def _compiler_versions() -> list[str]:
    return [found.version for name in _COMPILERS for found in importlib.metadata.distributions(name=name)]


class DriverLoader:
    """A `kernel.Loader` for a real GPU. Its kernels stay loaded, as a recorded graph may refer to them.

    Its `capability` alone decides what kernels do and how they are launched. The context's is only assembled for.
    """

    def __init__(self, context: Context) -> None:
        self.capability, self.multiprocessors = context.capability, context.multiprocessors
        self._context = context
        self._functions: dict[Source, Any] = {}

    def kernel(self, signature: Signature, block: Block) -> "DriverKernel":
        context, source = self._context, (signature, block.threads, block.min_blocks_per_sm, self.capability)
        if source not in self._functions:
            self._functions[source] = context.attempt(_load, machine_code(source, context.capability))
        return DriverKernel(context, self._functions[source], block, has_pdl(self.capability))


def _load(code: bytes) -> Any:
    with beside_captures():
        (function,) = check(cu.cuModuleEnumerateFunctions(1, check(cu.cuModuleLoadData(code))))
        check(cu.cuFuncLoad(function))
    return function


class DriverKernel:
    def __init__(self, context: Context, function: Any, block: Block, use_pdl: bool) -> None:
        self._context, self._function, self._block, self._use_pdl = context, function, block, use_pdl
        if block.cluster > PORTABLE_CLUSTER:
            self._allow("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        if block.shared_bytes > _USUAL_SHARED_BYTES:
            self._allow("MAX_DYNAMIC_SHARED_SIZE_BYTES", context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))

    def resident(self) -> int:
        context, block = self._context, self._block
        if block.cluster > 1:
            returned = context.attempt(cu.cuOccupancyMaxActiveClusters, self._function, self._config(block.cluster))
            return 0 if returned[0] == cu.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE else check(returned) * block.cluster
        each = context.call(
            cu.cuOccupancyMaxActiveBlocksPerMultiprocessor, self._function, block.threads, block.shared_bytes
        )
        return each * context.multiprocessors

    def bind(self, plan: Plan, blocks: int, arguments: Arguments, *maps: TensorMap) -> Launch:
        if blocks > _MOST_BLOCKS:
            raise MemoryError("the GPU has no room for a result of this size")
        function, config, parameters = self._function, self._config(0), Parameters(plan, arguments, maps)
        fill, (pointers, extra) = parameters.fill, parameters.passed
        context, handle, lock, grid = self._context, self._context.handle, threading.Lock(), plan.value(blocks)
        last_stream = last_blocks = 0

        def launch(words: Words, stream: int) -> None:
            nonlocal last_stream, last_blocks
            if cu.cuCtxGetCurrent()[1] != handle:
                return context.attempt(launch, words, stream)
            with lock:  # The driver reads the parameters with the GIL released.
                if stream != last_stream:
                    config.hStream = last_stream = stream
                if words[grid] != last_blocks:
                    config.gridDimX = last_blocks = words[grid]
                fill(words)
                returned = cu.cuLaunchKernelEx(config, function, pointers, extra)
            if returned[0]:
                check(returned)

        return launch

    def _allow(self, name: str, value: int) -> None:
        attribute = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        self._context.call(cu.cuFuncSetAttribute, self._function, attribute, value)

    def _config(self, blocks: int) -> Any:
        block, attributes = self._block, []
        if block.cluster > 1:
            attributes.append(cluster := _attribute("CLUSTER_DIMENSION"))
            cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = block.cluster, 1, 1
        if self._use_pdl:
            attributes.append(overlap := _attribute("PROGRAMMATIC_STREAM_SERIALIZATION"))
            overlap.value.programmaticStreamSerializationAllowed = 1
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = block.threads, 1, 1
        config.sharedMemBytes, config.attrs, config.numAttrs = block.shared_bytes, attributes, len(attributes)
        return config


def _attribute(name: str) -> Any:
    attribute = cu.CUlaunchAttribute()
    attribute.id = getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    return attribute
