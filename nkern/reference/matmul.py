"""Matrix products and the quantised formats."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from nkern.ir.formats import NF4_LEVELS, QUANTIZED, SUPER_BLOCK
from nkern.reference import activation as curves
from nkern.reference.base import Array, Curve, Maybe, wide, wide_or


def _epilogue(name: str | None) -> Curve:
    if name == "gelu_tanh":
        return lambda x: curves.gelu(x, "tanh")
    return getattr(curves, name) if name else wide


def linear(
    x: Array, weight: Any, bias: Maybe = None, *, activation: str | None = None, residual: Maybe = None
) -> Array:
    weight = dequantize(weight) if hasattr(weight, "codes") else wide(weight)
    return _epilogue(activation)(wide(x) @ weight.T + wide_or(bias, 0.0)) + wide_or(residual, 0.0)


def matmul(a: Array, b: Array) -> Array:
    return wide(a) @ wide(b)


def _ratio(x: Array, scale: Array) -> Array:
    return np.divide(x, scale, out=np.zeros_like(x), where=scale > 0)


def quantize_int8(weight: Array) -> SimpleNamespace:
    left, least = wide(weight), {}
    for axis in (1, 0) if len(weight) > weight.shape[1] else (0, 1):
        least[axis] = left.min(axis)
        left = left - np.expand_dims(least[axis], axis)
    rx = left.max(0)
    left = _ratio(left, rx)
    ry = left.max(1)
    codes = np.rint(_ratio(left, ry[:, None]) * 255).astype(np.uint8)
    return SimpleNamespace(format="int8", codes=codes, mx=least[0], rx=rx, my=least[1], ry=ry, shape=weight.shape)


def quantize_nf4(weight: Array, block_size: int = 64) -> SimpleNamespace:
    columns = np.arange(weight.shape[1])
    absmax = np.maximum.reduceat(np.abs(wide(weight)), columns[::block_size], 1)
    ratios = _ratio(wide(weight), absmax[:, columns // block_size])
    levels = np.pad(np.abs(ratios[..., None] - NF4_LEVELS).argmin(-1), ((0, 0), (0, len(columns) % 2)))
    codes = (levels[:, ::2] + 16 * levels[:, 1::2]).astype(np.uint8)
    return SimpleNamespace(format="nf4", codes=codes, absmax=absmax, shape=weight.shape, block_size=block_size)


def dequantize(matrix: Any) -> Array:
    """`matrix` has the fields of a quantised matrix, on the host."""
    if matrix.format == "int8":
        scaled = wide(matrix.codes) / 255 * wide(matrix.ry)[:, None] * wide(matrix.rx)
        return scaled + wide(matrix.my)[:, None] + wide(matrix.mx)
    form, k = QUANTIZED[matrix.format], np.arange(matrix.shape[1])

    def unpacked(plane: Any, bits: int) -> Array:
        return np.asarray(plane)[:, k * bits // 8] >> k * bits % 8 & (1 << bits) - 1

    def spread(name: str, size: int, default: float) -> Any:
        return wide(getattr(matrix, name))[:, k // size] if hasattr(matrix, name) else default

    codes = unpacked(matrix.codes, 8 // form.codes_per_byte)
    codes += 16 * unpacked(matrix.high, form.high_bits) if form.high_bits else 0
    values = np.array(form.levels)[codes] if form.levels else codes - form.zero
    scales = spread("absmax" if matrix.format == "nf4" else "scales", matrix.block_size, 1) - form.scale_zero
    offsets = spread("offsets", matrix.block_size, 0) * spread("super_offsets", SUPER_BLOCK, 1)
    return values * scales * spread("super_scales", SUPER_BLOCK, 1) + offsets
