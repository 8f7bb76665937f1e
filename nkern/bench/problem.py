"""Seeded inputs of one shape and dtype on one device, and the check and the timing of a workload on them."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

import nkern as nk
from nkern import reference
from nkern.bench.timer import Rig
from nkern.bench.workloads import Call, Inputs, Workload

_SAMPLE = 1 << 15  # Elements for which the reference takes a few milliseconds.
_FEWEST_ROWS = 2
_LEAST_TOLERANCE = 1e-4  # A float32 sum of a million terms may be this far off.


class WrongResult(Exception):
    """A result disagrees with the float64 reference."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    nbytes: float
    """The least that the op must move."""
    copy_rate: float
    """The bytes that the fastest plain copy read and wrote in a second, in the same race."""
    rivals: dict[str, float]
    """The seconds of any other libraries in that race."""

    @property
    def rate(self) -> float:
        return self.nbytes / self.seconds

    @property
    def share(self) -> float:
        return self.rate / self.copy_rate


class Problem:
    """Each row of the inputs is one of a few random rows, picked at random.

    That lets the device make gigabytes of input itself, and the reference know all of a result, sums over rows
    included, from those few.
    """

    def __init__(self, rig: Rig, rows: int, width: int, dtype: str) -> None:
        self.rig = rig
        self._dtype = np.dtype(dtype)
        self._nbytes = rows * width * self._dtype.itemsize
        random = np.random.default_rng(width)
        distinct = min(rows, max(_SAMPLE // width, _FEWEST_ROWS))
        x, other, grad = random.standard_normal((3, distinct, width))
        grad /= 16  # Keeps its sums over rows within float16's range.
        weight, bias = random.standard_normal((2, width)).astype(dtype)
        drawn = {"x": x, "other": other, "grad": grad, "probabilities": reference.softmax(x)}
        matrices = {name: matrix.astype(dtype) for name, matrix in drawn.items()}
        self._picks, self._shuffle = random.integers(distinct, size=rows), random.permutation(rows)
        self._few = Inputs(**matrices, weight=weight, bias=bias, indices=np.arange(distinct))
        gathered = {name: rig.gather(matrix, self._picks) for name, matrix in matrices.items()}
        self.inputs = Inputs(**gathered, weight=rig.put(weight), bias=rig.put(bias), indices=rig.put(self._shuffle))
        step = rows // distinct
        self._sample = slice((rows - 1) % step, None, step)
        self._expected: dict[str, list[np.ndarray]] = {}

    def checked(self, workload: Workload, *, allocating: bool = False) -> Call:
        """nkern's call for the workload, once it has been compiled and found right."""
        call = workload.bind(nk, self.inputs)
        results = call()
        self.check(workload, results)
        return call if allocating else functools.partial(call, out=results)

    def check(self, workload: Workload, results: Any, slack: float = 1) -> None:
        """Raise WrongResult unless a sample of each result's rows, and all of each sum over rows, is right."""
        tolerance = slack * max(float(ml_dtypes.finfo(self._dtype).eps), _LEAST_TOLERANCE)
        if workload.name not in self._expected:
            self._expected[workload.name] = self._reference(workload)
        for result, expected in zip(_each(results), self._expected[workload.name], strict=True):
            require_close(self.rig.fetch(result[self._sample] if result.ndim > 1 else result), expected, tolerance)

    def time(self, workload: Workload, call: Call, **rivals: Call) -> Timing:
        """Race `call` against the fastest plain copy, and against any rivals."""
        seconds = self.rig.race({"ours": call, "copy": self._fastest_copy} | rivals)
        return Timing(
            seconds.pop("ours"), workload.passes * self._nbytes, 2 * self._nbytes / seconds.pop("copy"), seconds
        )

    @functools.cached_property
    def _fastest_copy(self) -> Call:
        seconds = self.rig.race({copy: copy for copy in self.rig.copies(self.inputs.x)})
        return min(seconds, key=seconds.__getitem__)

    def _reference(self, workload: Workload) -> list[np.ndarray]:
        picks = self._picks[self._shuffle] if workload.family == "lookup" else self._picks
        results = _each(workload.call(reference, self._few))
        rows, sums = [y[picks[self._sample]] for y in results if y.ndim > 1], ()
        if len(rows) < len(results):
            # A sum over rows is linear in each row's gradient, so a row that comes n times counts n times.
            counts = np.bincount(picks, minlength=len(self._few.grad))
            weighted = replace(self._few, grad=self._few.grad * counts[:, None].astype(float))
            sums = _each(workload.call(reference, weighted))[len(rows) :]
        return [y.astype(self._dtype).astype(np.float64) for y in (*rows, *sums)]


def require_close(found: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    error = _length(found.astype(np.float64) - expected) / max(_length(expected), np.finfo(float).tiny)
    if not error <= tolerance:
        raise WrongResult(f"off the reference by {error:.1e} of its size, expected at most {tolerance:.1e}")


def _each(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _length(x: np.ndarray) -> float:
    # np.linalg.norm would wake the BLAS's threads, which then spin on the cores that are about to be timed.
    return float(np.sqrt(np.square(x).sum()))
