"""What a call costs the host: repeated, with a scalar that it has never had, and with a new number of rows."""

import functools
import gc
import importlib.util
import itertools
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import nkern as nk
from benchmarks import compat
from nkern import reference
from nkern.bench.problem import as_tuple, require_close, tolerance_of
from nkern.bench.timer import Call, Timer

OPS = {
    "rms_norm": ("x weight", "eps"),
    "softmax": ("x", "scale"),
    "silu_mul": ("x other", None),
    "rms_norm_bwd": ("other x weight", "eps"),
    "linear": ("x matrix", None),
}
"""Each op's arrays, and its scalar."""
ARRAYS = ["default", "torch"]
"""The default is NumPy's on the CPU, and otherwise `nk.Array`."""

ROWS = 8
NEW_COUNTS = 300
_FEW_ROWS = 16
_WARM_UP_STRIDE = 5  # Odd, so that the warm-up meets every kernel that a count's size or alignment may call for.

_new_scalars = itertools.count(2**-3, 2**-26)  # They differ in float32 too.


class HostTimer(Timer):
    """Leaves out the final wait for the device."""

    rounds = 9
    batch_seconds = 0.005

    def seconds(self, call: Call, repeats: int) -> float:
        nk.synchronize(self.device)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats


class Calls:
    """One op on inputs so small that its kernel hides nothing, compiled for any row count and found right."""

    def __init__(self, device: str, arrays: str, op: str, new_counts: int) -> None:
        self.timer = HostTimer(device, compat.is_software(device))
        self._op, self._arrays, (self._names, self.scalar) = op, arrays, OPS[op]
        # A GPU works while the host goes on, so it can have a model's width and dtype.
        width, self._dtype = (16, "float32") if device == "cpu" or self.timer.is_software else (1024, "bfloat16")
        random = np.random.default_rng(0)
        counts = range(1, _FEW_ROWS + 1 + new_counts * len(ARRAYS) * _WARM_UP_STRIDE // (_WARM_UP_STRIDE - 1))
        seen = [count for count in counts if count <= _FEW_ROWS or (counts[-1] - count) % _WARM_UP_STRIDE == 0]
        unseen = random.permutation(sorted(set(counts) - set(seen))).tolist()
        self._unseen = unseen[ARRAYS.index(arrays) :: len(ARRAYS)]  # Two libraries may share a plan.
        shapes = {"x": (len(counts), width), "other": (len(counts), width), "weight": width, "matrix": (width, width)}
        self._host = {name: random.standard_normal(shapes[name]).astype(self._dtype) for name in self._names.split()}
        self._inputs = {name: self._put(host) for name, host in self._host.items()}
        for count in reversed(seen):
            self.bound(nk, count)()
        self._check(ROWS)

    def bound(self, ops: Any, rows: int = ROWS) -> Call:
        return partial(getattr(ops, self._op), *_first_rows(self._inputs, rows))

    def repeated(self) -> Call:
        """It is given its scalar as `new_scalar` is, so that the two differ in nothing else."""
        return self._with_scalars(itertools.repeat(2**-4)) if self.scalar else self.bound(nk)

    def new_scalar(self) -> Call:
        for value in (0.25, 0.5):
            self._check(ROWS, **{self.scalar: value})
        return self._with_scalars(_new_scalars)

    @functools.cached_property
    def row_counts(self) -> dict[str, float]:
        """The seconds of a first and a second pass over counts in a random order. A process has only one first."""
        calls = [self.bound(nk, count) for count in self._unseen]
        gc.collect()
        gc.freeze()  # A full collection of a compiler's or torch's objects would be most of a mean.
        passes = {"new rows": self._each_timed(calls), "same rows": self._each_timed(calls)}
        gc.unfreeze()
        self._check(min(self._unseen))
        averages = statistics.mean, statistics.median
        return {f"{name}, {each.__name__}": each(seconds) for name, seconds in passes.items() for each in averages}

    def _each_timed(self, calls: list[Call]) -> list[float]:
        nk.synchronize(self.timer.device)
        times = [time.perf_counter()]
        for call in calls:
            call()
            times.append(time.perf_counter())
        return np.diff(times).tolist()

    def _with_scalars(self, values: Iterator[float]) -> Call:
        function, arrays, name = getattr(nk, self._op), _first_rows(self._inputs, ROWS), self.scalar
        return lambda: function(*arrays, **{name: next(values)})

    def _put(self, host: np.ndarray) -> Any:
        if self._arrays == "default":
            return self.timer.put(host)
        import torch

        return torch.from_numpy(host.astype(np.float32)).to(self.timer.device, getattr(torch, self._dtype))

    def _check(self, rows: int, **options: float) -> None:
        expected = getattr(reference, self._op)(*_first_rows(self._host, rows), **options)
        for found, wanted in zip(as_tuple(self.bound(nk, rows)(**options)), as_tuple(expected), strict=True):
            require_close(nk.to_numpy(found), wanted, tolerance_of(self._dtype))


def _first_rows(inputs: dict[str, Any], rows: int) -> tuple[Any, ...]:
    return tuple(array[:rows] if name in ("x", "other") else array for name, array in inputs.items())


@functools.cache
def calls_of(device: str, arrays: str, op: str, new_counts: int = NEW_COUNTS) -> Calls:
    """There is one of each in a process, as a second would find no row count new."""
    if arrays == "torch" and (device == "webgpu" or not importlib.util.find_spec("torch")):
        raise NotImplementedError(f"there is no torch for {device}")
    return Calls(device, arrays, op, new_counts)
