"""Which matrix products are measured, beside what, and to what goal."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nkern.bench.matmul import QUANTISED
from nkern.cli import DTYPES

Shape = tuple[int, int]

FORMATS = (*DTYPES, "fused", *QUANTISED)
"""A weight's dtype or format. "fused" is a dense one, with a bias, GELU and a residual."""
SHAPES = ((2560, 2560), (4096, 4096), (11008, 4096), (4096, 14336), (65536, 4096))
LARGE = 2**25
"""The weights in a matrix on which quantised formats have goals on CUDA."""

_SQUARE = ((4096, 4096),)
_ROWS: dict[str, list[tuple[str, Sequence[int], Sequence[Shape]]]] = {
    "cuda": [
        ("bfloat16", (1, 2, 8, 16, 32, 64, 256, 4096), SHAPES),
        ("fused", (1, 32, 4096), SHAPES),
        *((form, (1, 2, 4, 8, 32, 4096), SHAPES) for form in QUANTISED),
        ("float16", (1, 32, 4096), SHAPES),
        ("float32", (1, 32, 4096), SHAPES),
    ],
    "webgpu": [
        *((form, (1,), SHAPES) for form in ("float16", "float32", *QUANTISED)),
        ("float16", (8, 64, 4096), _SQUARE),
        *((form, (4096,), _SQUARE) for form in ("float32", *QUANTISED)),
    ],
    "cpu": [
        *((form, (1,), SHAPES) for form in ("float16", *QUANTISED)),
        ("float32", (1, 8, 64, 256), SHAPES[:-1]),
        ("float32", (1024,), SHAPES[:2]),
    ],
}


class Product(NamedTuple):
    device: str
    format: str
    dtype: str
    """That of x, and of the weight that a peer is given."""
    rows: int
    shape: Shape

    @property
    def op(self) -> str:
        """What shares a kernel, roughly: once it has cost a process, the rest is not tried."""
        return f"linear {self.format} {'few' if self.rows <= 8 else 'some' if self.rows <= 64 else 'many'} rows"

    @property
    def label(self) -> str:
        return f"linear {self.format} {self.rows} by {self.shape[0]}x{self.shape[1]}"

    @property
    def weight(self) -> str:
        return self.format if self.format in QUANTISED else self.dtype


@dataclass(frozen=True)
class Race:
    seconds: float
    nbytes: int
    flops: int
    peer_seconds: float | None
    """On WebGPU, the time in which a plain copy moves as many bytes."""

    @property
    def speed_up(self) -> float | None:
        return self.peer_seconds and self.peer_seconds / self.seconds


def chosen(
    device: str, formats: Sequence[str], rows: Sequence[int], shapes: Sequence[Shape], x_dtype: str | None
) -> list[Product]:
    """The device's usual products, with whatever is given in place of the usual. Those of one shape come together."""

    def each() -> Iterator[Product]:
        usual = _ROWS[device]
        others = [(form, (1, 256), SHAPES[:2]) for form in formats if form not in {line[0] for line in usual}]
        for form, usual_rows, usual_shapes in usual + others:
            dtype = form if form in DTYPES else x_dtype or ("bfloat16" if device == "cuda" else "float16")
            if form in (formats or FORMATS):
                for shape in shapes or usual_shapes:
                    yield from (Product(device, form, dtype, count, shape) for count in rows or usual_rows)

    products = list(dict.fromkeys(each()))
    order = list(dict.fromkeys(product.format for product in products))
    return sorted(products, key=lambda product: (math.prod(product.shape), product.shape, order.index(product.format)))


def speed_up_goal(product: Product) -> float | None:
    """The least that the peer's time over nkern's should be."""
    form, rows = product.format, product.rows
    if product.device == "webgpu":
        return 0.80 if rows == 1 and form in DTYPES else None
    if product.device == "cpu":
        if rows == 1:
            return {"float16": 1.0, "int8": 1.7}.get(form)
        return 0.8 if form == "float32" and rows >= 256 else None
    if form in QUANTISED:
        if rows <= 8 and math.prod(product.shape) >= LARGE:
            return {"int8": 1.6, "nf4": 2.0}[form]
        return 0.7 if rows >= 4096 else None
    if form in ("fused", "float32"):
        return {"fused": 1.0, "float32": 0.7}[form]
    return 0.95 if rows == 1 else 0.85 if rows <= 64 or rows >= 4096 else None


def flops_goal(product: Product) -> float | None:
    square = (product.rows, *product.shape) == (4096,) * 3
    return 30e12 if product.device == "webgpu" and square and product.format in DTYPES else None
