"""ggml's CPU and Vulkan backends, by way of its C interface."""

import contextlib
import ctypes
import functools
import mmap
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks import Refusal

REPACKED = ("q4_0", "iq4_nl", "q4_k")
"""Those that it repacks on x86."""

_CONTEXT_BYTES = 4 << 20
_FLOAT32 = gguf.GGMLQuantizationType.F32
_IGNORE = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda level, text, data: None)


class _InitParams(ctypes.Structure):
    _fields_ = ("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)


_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "log_set": (None, c_void_p, c_void_p),
    "init": (c_void_p, _InitParams),
    "free": (None, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "get_data": (c_void_p, c_void_p),
    "backend_get_default_buffer_type": (c_void_p, c_void_p),
    "backend_tensor_alloc": (c_int, c_void_p, c_void_p, c_void_p),
    "backend_tensor_copy": (None, c_void_p, c_void_p),
    "backend_free": (None, c_void_p),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_get_base": (c_void_p, c_void_p),
    "backend_buffer_get_size": (c_size_t, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}
"""Each function's result, and then its arguments."""
_BACKENDS: dict[str, dict[str, tuple[Any, ...]]] = {
    "CPU": {
        "backend_cpu_init": (c_void_p,),
        "backend_cpu_reg": (c_void_p,),
        "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    },
    "Vulkan": {"backend_vk_init": (c_void_p, c_size_t)},
}


class Unsupported(Exception):
    """ggml has no repacked kernel for this format on this processor."""


@functools.cache
def library(path: str, backend: str) -> Any:
    """The functions of a backend's library, and of the libggml-base that it links, without their prefix."""
    prototypes = _PROTOTYPES | _BACKENDS[backend]
    try:
        loaded = ctypes.CDLL(str(Path(path).absolute()))
        functions = {name: getattr(loaded, f"ggml_{name}") for name in prototypes}
    except (OSError, AttributeError) as error:
        raise Refusal(f"{path} is not ggml's {backend} library: {error}") from None
    for name, function in functions.items():
        function.restype, *function.argtypes = prototypes[name]
    functions["log_set"](_IGNORE, None)  # It notes each tensor that it repacks.
    return type("Ggml", (), functions)


class Products(contextlib.ExitStack):
    """A graph that multiplies `x` by each of several copies of a weight. Its memory is freed on leaving the block."""

    def __init__(self, ggml: Any, backend: int, x: np.ndarray, blocks: np.ndarray, form: str) -> None:
        super().__init__()
        self._ggml, self._backend, self._shape = ggml, backend, (len(x), len(blocks))
        self.callback(ggml.backend_free, backend)
        self._plain = ggml.backend_get_default_buffer_type(backend)
        self._kind = gguf.GGMLQuantizationType[form.upper().replace("FLOAT", "F")]
        self._results: list[int] = []
        self._graph = ggml.new_graph(self._context())

    def __call__(self) -> None:
        self._ggml.backend_graph_compute(self._backend, self._graph)

    def last_result(self) -> np.ndarray:
        y = np.empty(self._shape, np.float32)
        self._ggml.backend_tensor_get(self._results[-1], y.ctypes.data, 0, y.nbytes)
        return y

    def _context(self) -> int:
        context = self._ggml.init(_InitParams(_CONTEXT_BYTES, None, True))
        self.callback(self._ggml.free, context)
        return context

    def _matrices(self, context: int, count: int, shape: tuple[int, int], kind: int = _FLOAT32) -> list[int]:
        return [self._ggml.new_tensor_2d(context, kind, shape[1], shape[0]) for _ in range(count)]

    def _allocate(self, context: int, buffer_type: int) -> int:
        buffer = self._ggml.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
        self.callback(self._ggml.backend_buffer_free, buffer)
        return buffer

    def _fill(self, tensor: int, values: np.ndarray) -> None:
        self._ggml.backend_tensor_set(tensor, values.ctypes.data, 0, values.nbytes)


class OnVulkan(Products):
    """So many products, going round the copies. As in a model, each waits for the last and has an `x` of its own.

    ggml would run products side by side unless they write the same memory, and would round a shared `x` only once.
    """

    def __init__(self, path: str, x: np.ndarray, blocks: np.ndarray, form: str, copies: int, length: int) -> None:
        ggml = library(path, "Vulkan")
        super().__init__(ggml, ggml.backend_vk_init(0), x, blocks, form)
        stored, rest, nodes = self._context(), self._context(), self._context()
        weights = self._matrices(stored, copies, (len(blocks), x.shape[1]), self._kind)
        inputs, (y,) = self._matrices(rest, 2, x.shape), self._matrices(rest, 1, self._shape)
        self._allocate(stored, self._plain)
        buffer = self._allocate(rest, self._plain)
        for (first, *others), values in [(weights, blocks), (inputs, x)]:
            self._fill(first, values)
            for other in others:
                ggml.backend_tensor_copy(first, other)
        self._results = [ggml.mul_mat(nodes, weights[i % copies], inputs[i % 2]) for i in range(length)]
        for result in self._results:
            ggml.backend_tensor_alloc(buffer, result, ggml.get_data(y))
            ggml.build_forward_expand(self._graph, result)


class OnCpu(Products):
    def __init__(
        self, path: str, x: np.ndarray, blocks: np.ndarray, form: str, copies: int, threads: int, repacked: bool
    ) -> None:
        ggml = library(path, "CPU")
        super().__init__(ggml, ggml.backend_cpu_init(), x, blocks, form)
        ggml.backend_cpu_set_n_threads(self._backend, threads)
        stored, rest = self._context(), self._context()
        weights = self._matrices(stored, copies, (len(blocks), x.shape[1]), self._kind)
        (inputs,) = self._matrices(rest, 1, x.shape)
        self._results = [ggml.mul_mat(rest, weight, inputs) for weight in weights]
        self._allocate(stored, self._repacking() if repacked else self._plain)
        self._allocate(rest, self._plain)
        if not ggml.backend_supports_op(self._backend, self._results[0]):
            self.close()
            raise Unsupported
        self._fill(inputs, x)
        for weight, result in zip(weights, self._results):
            self._fill(weight, blocks)
            ggml.build_forward_expand(self._graph, result)

    def _allocate(self, context: int, buffer_type: int) -> int:
        buffer = super()._allocate(context, buffer_type)
        if hasattr(mmap, "MADV_HUGEPAGE"):  # NumPy asks for huge pages for ours.
            base, size = self._ggml.backend_buffer_get_base(buffer), self._ggml.backend_buffer_get_size(buffer)
            ctypes.CDLL(None).madvise(c_void_p(base & -mmap.PAGESIZE), c_size_t(size), mmap.MADV_HUGEPAGE)
        return buffer

    def _repacking(self) -> int:
        """The type of buffer that interleaves a weight's rows as it is filled."""
        ggml = self._ggml
        address = ggml.backend_reg_get_proc_address(ggml.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(ggml.backend_get_device(self._backend))
        for extra in extras:
            if extra is None or b"REPACK" in ggml.backend_buft_name(extra):
                break
        if extra is None:
            self.close()
            raise Unsupported
        return extra
