"""Seeded matmuls on one device, for benchmarks: a `linear` that is checked and never finds its weight cached.

As in a Problem, each row of an operand is one of a few random rows, so the reference needs only those.
"""

import itertools
import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import nkern as nk
from nkern import reference

from .problem import require_close
from .timer import AnyArray, Call, Timer

# Benchmarks also run on commits that lack some formats, so they are named here.
GGML = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "q4_k", "q5_k", "q6_k")
QUANTISED = ("int8", "nf4", *GGML)

_FLOAT16_FIELDS = dict.fromkeys(("q4_1", "q5_1", "q4_k", "q5_k"), (0, 1)) | {"q6_k": (-1,)}
"""Their places among a block's pairs of bytes, where there is more than a scale at the start."""
_DISTINCT_ROWS = 31
_CHECKED_ROWS = 16
_MOST_COPIES = 256
_LEAST_TOLERANCE = 5e-5  # Far below the error of TF32, or of any other narrowed operand.


def random_blocks(form: str, shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """ggml's blocks for an (N, K) matrix: any bytes, but for the float16 fields, which are small and finite."""
    import gguf

    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[form.upper()]]
    counts, random = (shape[0], shape[1] // weights), np.random.default_rng(seed)
    blocks = random.integers(256, size=(counts[0], counts[1] * size), dtype=np.uint8)
    for field in _FLOAT16_FIELDS.get(form, (0,)):
        blocks.view(np.float16).reshape(*counts, size // 2)[..., field] = random.normal(0, 0.002, counts)
    return blocks


class Weights:
    """Copies of one (N, K) matrix, which between them overflow the device's caches. `form` may be a dtype."""

    def __init__(self, timer: Timer, shape: tuple[int, int], form: str) -> None:
        self.timer, self.shape = timer, shape
        random = np.random.default_rng(shape)
        few = random.standard_normal((_DISTINCT_ROWS, shape[1])) / math.sqrt(shape[1])
        self._form, self.picks = form, random.integers(len(few), size=shape[0])
        self.few: Any
        if form in GGML:
            self.blocks = random_blocks(form, few.shape)
            """Of the few rows, as ggml takes them."""
            self.few = nk.BlockMatrix(self.blocks, form)
        else:
            self.few = getattr(reference, f"quantize_{form}")(few) if form in QUANTISED else few.astype(form)
        first = self._gathered()
        self.nbytes = first.nbytes if form in QUANTISED else math.prod(shape) * self.few.itemsize
        count = min(math.ceil(timer.uncached_bytes / self.nbytes), _MOST_COPIES)
        self.copies = [first, *(self._gathered() for _ in range(count - 1))]
        self.turns = itertools.cycle(self.copies)
        """Peers share this, so that none reads a copy that another has just brought in."""

    def _gathered(self) -> Any:
        few, timer = self.few, self.timer
        if self._form not in QUANTISED:
            return timer.gather(few, self.picks)
        if self._form in GGML:
            return nk.BlockMatrix._of(self._form, [timer.gather(plane, self.picks) for plane in few._arrays])
        codes = timer.gather(few.codes, self.picks)
        if self._form == "nf4":
            return nk.NF4Matrix(codes, timer.put(few.absmax.astype(np.float32)[self.picks]), self.shape, few.block_size)
        scales = few.mx, few.rx, few.my[self.picks], few.ry[self.picks]
        return nk.Int8Matrix(codes, *(timer.put(scale.astype(np.float32)) for scale in scales))


class Epilogue(NamedTuple):
    bias: AnyArray = None
    activation: str | None = None
    residual: AnyArray = None


class Layer:
    """`rows` rows of `dtype` by each of the weights in turn; if `fused`, with a bias, GELU and a residual."""

    def __init__(self, weights: Weights, rows: int, dtype: str, *, fused: bool = False) -> None:
        self.weights, self.timer, self._dtype = weights, weights.timer, np.dtype(dtype)
        n, k = weights.shape
        random = np.random.default_rng(rows)
        few = random.standard_normal((min(rows, _DISTINCT_ROWS), k)).astype(dtype)
        picks = random.permutation(rows) % len(few)
        self.x = self.timer.gather(few, picks)
        self.flops = 2 * rows * n * k
        self.nbytes = weights.nbytes + rows * (k + n * (1 + fused)) * self._dtype.itemsize
        step = math.ceil(rows / _CHECKED_ROWS)
        self._sample = slice((rows - 1) % step, None, step)

        bias, residual = (random.standard_normal(size).astype(dtype) for size in (_DISTINCT_ROWS, (len(few), 1)))
        small, self.epilogue = Epilogue(), Epilogue()
        if fused:
            small = Epilogue(bias, "gelu", residual)
            wide = self.timer.gather(residual.repeat(n, 1), picks)
            self.epilogue = Epilogue(self.timer.put(bias[weights.picks]), "gelu", wide)
        self._expected = reference.linear(few, weights.few, **small._asdict())[picks[self._sample]][:, weights.picks]

    def checked(self) -> tuple[Call, AnyArray]:
        """nkern's call, once it has been compiled and found right, and the array that it writes."""
        x, turns, (bias, activation, residual) = self.x, self.weights.turns, self.epilogue
        y = nk.linear(x, next(turns), bias, activation=activation, residual=residual)
        self.check(y)
        return lambda: nk.linear(x, next(turns), bias, activation=activation, residual=residual, out=y), y

    def check(self, y: AnyArray, slack: float = 1) -> None:
        """Raise WrongResult unless a sample of the rows is right."""
        tolerance = slack * max(float(ml_dtypes.finfo(self._dtype).eps), _LEAST_TOLERANCE)
        require_close(self.timer.fetch(y[self._sample]), self._expected, tolerance)
