"""ggml's CPU backend, by way of its C interface."""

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
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_cpu_buffer_type": (c_void_p,),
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


class Unsupported(Exception):
    """ggml has no repacked kernel for this format on this processor."""


@functools.cache
def library(path: str) -> Any:
    """The functions of libggml-cpu, and of the libggml-base that it links, without their prefix."""
    try:
        loaded = ctypes.CDLL(str(Path(path).absolute()))
        functions = {name: getattr(loaded, f"ggml_{name}") for name in _PROTOTYPES}
    except (OSError, AttributeError) as error:
        raise Refusal(f"{path} is not ggml's CPU library: {error}") from None
    for name, function in functions.items():
        function.restype, *function.argtypes = _PROTOTYPES[name]
    functions["log_set"](_IGNORE, None)  # It notes each tensor that it repacks.
    return type("Ggml", (), functions)


class Products(contextlib.ExitStack):
    """A graph that multiplies `x` by each of several copies of a weight. Its memory is freed on leaving the block."""

    def __init__(
        self, path: str, x: np.ndarray, blocks: np.ndarray, form: str, copies: int, threads: int, repacked: bool
    ) -> None:
        super().__init__()
        self._ggml = ggml = library(path)
        self._shape, self._backend = (len(x), len(blocks)), ggml.backend_cpu_init()
        self.callback(ggml.backend_free, self._backend)
        ggml.backend_cpu_set_n_threads(self._backend, threads)
        kinds, plain = gguf.GGMLQuantizationType, ggml.backend_cpu_buffer_type()
        kind, stored, rest = kinds[form.upper().replace("FLOAT", "F")], self._context(), self._context()
        weights = [ggml.new_tensor_2d(stored, kind, x.shape[1], len(blocks)) for _ in range(copies)]
        inputs = ggml.new_tensor_2d(rest, kinds.F32, x.shape[1], len(x))
        self._results = [ggml.mul_mat(rest, weight, inputs) for weight in weights]
        self._allocate(stored, self._repacking() if repacked else plain)
        self._allocate(rest, plain)
        if not ggml.backend_supports_op(self._backend, self._results[0]):
            self.close()
            raise Unsupported
        self._graph = ggml.new_graph(rest)
        ggml.backend_tensor_set(inputs, x.ctypes.data, 0, x.nbytes)
        for weight, result in zip(weights, self._results):
            ggml.backend_tensor_set(weight, blocks.ctypes.data, 0, blocks.nbytes)
            ggml.build_forward_expand(self._graph, result)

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

    def _allocate(self, context: int, buffer_type: int) -> None:
        buffer = self._ggml.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
        self.callback(self._ggml.backend_buffer_free, buffer)
        if hasattr(mmap, "MADV_HUGEPAGE"):  # NumPy asks for huge pages for ours.
            base, size = self._ggml.backend_buffer_get_base(buffer), self._ggml.backend_buffer_get_size(buffer)
            ctypes.CDLL(None).madvise(c_void_p(base & -mmap.PAGESIZE), c_size_t(size), mmap.MADV_HUGEPAGE)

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
