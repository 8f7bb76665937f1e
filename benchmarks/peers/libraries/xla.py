"""JAX under nkern's names, with float32 arithmetic like ours. XLA fuses each op as it sees fit."""

import os
import sys
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or it takes most of the GPU's memory.

import jax
import jax.numpy as jnp
from jax import Array, nn

from benchmarks.peers.libraries import EPS
from nkern.bench.timer import Call
from nkern.bench.workloads import Inputs, Workload

add, mul, sum = jnp.add, jnp.multiply, jnp.sum


def gelu(x: Array, approximate: str = "none") -> Array:
    return nn.gelu(x, approximate == "tanh")


def silu_mul(a: Array, b: Array) -> Array:
    return nn.silu(a) * b


def gelu_mul(a: Array, b: Array, approximate: str = "none") -> Array:
    return gelu(a, approximate) * b


def rms_norm(x: Array, weight: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + EPS) * weight


def fused_add_rms_norm(x: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
    return rms_norm(x + residual, weight), x + residual


def layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    return rms_norm(x - x.mean(-1, keepdims=True), weight) + bias


def softmax(x: Array, axis: int = -1, scale: float = 1.0, mask: Array | None = None) -> Array:
    return nn.softmax(x if mask is None else x * scale + mask, axis)


def softmax_bwd(grad: Array, y: Array, axis: int = -1) -> Array:
    return y * (grad - (grad * y).sum(axis, keepdims=True))


def __getattr__(name: str) -> Call:
    """Any other op is `jax.nn`'s of that name, and any other gradient comes from the forward formula."""
    if name.startswith("_"):
        raise AttributeError(name)
    if not name.endswith("_bwd"):
        return getattr(nn, name)
    forward = getattr(sys.modules[__name__], name.removesuffix("_bwd"))
    return lambda grad, *arrays, **options: jax.vjp(lambda *given: forward(*given, **options), *arrays)[1](grad)


class Jitted:
    """JAX queues work on threads and streams of its own, so a timer must `wait` for it."""

    def __init__(self, workload: Workload, tensors: Inputs) -> None:
        def function(arrays: dict[str, Array]) -> Any:
            wide = Inputs(**{name: x.astype(jnp.float32) for name, x in arrays.items()}, indices=None)
            return jax.tree.map(lambda y: y.astype(arrays["x"].dtype), workload.call(sys.modules[__name__], wide))

        self._function, self._results = jax.jit(function), None
        given = {name: x for name, x in vars(tensors).items() if name != "indices" and x is not None}
        self._arrays = {name: jnp.array(jnp.from_dlpack(x)) for name, x in given.items()}

    def __call__(self) -> Any:
        self._results = self._function(self._arrays)
        return self._results

    def wait(self) -> None:
        jax.block_until_ready(self._results)
