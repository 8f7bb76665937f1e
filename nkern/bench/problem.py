"""Seeded inputs of one shape and dtype on one device, and the check of a workload on them."""

import functools
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

import nkern as nk
from nkern import reference

from .timer import Call, Timer
from .workloads import TABLE_WIDTH, WORKLOADS, Inputs, Workload

_SAMPLE = 1 << 15  # Elements for which the reference takes a few milliseconds.
_FEWEST_ROWS = 2
_LEAST_TOLERANCE = 1e-4  # A float32 sum of a million terms may be this far off.


class WrongResult(Exception):
    """A result disagrees with the float64 reference."""


class Problem:
    """Each row of the inputs is one of a few random rows, picked at random.

    That lets the device make gigabytes of input itself, and the reference know all of a result, sums over rows
    included, from those few.
    """

    def __init__(self, timer: Timer, rows: int, width: int, dtype: str) -> None:
        self.timer = timer
        self._dtype = np.dtype(dtype)
        self.copied_bytes = 2 * rows * width * self._dtype.itemsize
        """What `copy` reads and writes."""
        random = np.random.default_rng(width)
        distinct = min(rows, max(_SAMPLE // width, _FEWEST_ROWS))
        x, other, grad = random.standard_normal((3, distinct, width))
        grad /= 16  # Keeps its sums over rows within float16's range.
        weight, bias = random.standard_normal((2, width)).astype(dtype)
        matrices = {"x": x.astype(dtype), "other": other.astype(dtype), "grad": grad.astype(dtype)}
        self._picks, self._shuffle = random.integers(distinct, size=rows), random.permutation(rows)
        angles = random.uniform(0, 7, (distinct, TABLE_WIDTH)).astype(np.float32)
        matrices |= {"cos": np.cos(angles), "sin": np.sin(angles)}
        self._few = Inputs(**matrices, weight=weight, bias=bias, indices=np.arange(distinct))
        gathered = {name: timer.gather(matrix, self._picks) for name, matrix in matrices.items()}
        put = {"weight": timer.put(weight), "bias": timer.put(bias), "indices": timer.put(self._shuffle)}
        self._inputs: dict[str | None, Inputs] = {None: Inputs(**gathered, **put)}
        """By the workload that gave their `y`."""
        step = rows // distinct
        self._sample = slice((rows - 1) % step, None, step)
        self._expected: dict[str, list[np.ndarray]] = {}

    def inputs(self, workload: Workload) -> Inputs:
        if workload.forward not in self._inputs:
            y = self.timer.gather(self._few_for(workload).y, self._picks)
            self._inputs[workload.forward] = replace(self._inputs[None], y=y)
        return self._inputs[workload.forward]

    @functools.cached_property
    def copy(self) -> Call:
        """The fastest plain copy of one input."""
        return self.timer.fastest_copy(self._inputs[None].x)

    def checked(self, workload: Workload, *, allocating: bool = False) -> Call:
        """nkern's call for the workload, once it has been compiled and found right."""
        call = workload.bind(nk, self.inputs(workload))
        results = call()
        self.check(workload, results)
        return call if allocating else functools.partial(call, out=results)

    def check(self, workload: Workload, results: Any, slack: float = 1) -> None:
        """Raise WrongResult unless a sample of each result's rows, and all of each sum over rows, is right."""
        tolerance = slack * tolerance_of(self._dtype)
        if workload.name not in self._expected:
            self._expected[workload.name] = self._reference(workload)
        for result, expected in zip(as_tuple(results), self._expected[workload.name], strict=True):
            require_close(self.timer.fetch(result[self._sample] if result.ndim > 1 else result), expected, tolerance)

    def _few_for(self, workload: Workload) -> Inputs:
        if workload.forward is None:
            return self._few
        return replace(self._few, y=WORKLOADS[workload.forward].call(reference, self._few).astype(self._dtype))

    def _reference(self, workload: Workload) -> list[np.ndarray]:
        few, picks = self._few_for(workload), self._picks[self._shuffle] if workload.family == "lookup" else self._picks
        results = as_tuple(workload.call(reference, few))
        rows, sums = [y[picks[self._sample]] for y in results if y.ndim > 1], ()
        if len(rows) < len(results):
            # A sum over rows is linear in each row's gradient, so a row that comes n times counts n times.
            counts = np.bincount(picks, minlength=len(few.grad))
            weighted = replace(few, grad=few.grad * counts[:, None].astype(float))
            sums = as_tuple(workload.call(reference, weighted))[len(rows) :]
        return [y.astype(self._dtype).astype(np.float64) for y in (*rows, *sums)]


def tolerance_of(dtype: Any) -> float:
    return max(float(ml_dtypes.finfo(dtype).eps), _LEAST_TOLERANCE)


def require_close(found: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    error = _length(found.astype(np.float64) - expected) / max(_length(expected), np.finfo(float).tiny)
    if not error <= tolerance:
        raise WrongResult(f"off the reference by {error:.1e} of its size, expected at most {tolerance:.1e}")


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _length(x: np.ndarray) -> float:
    # np.linalg.norm would wake the BLAS's threads, which then spin on the cores that are about to be timed.
    return float(np.sqrt(np.square(x).sum()))
