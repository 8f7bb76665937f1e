"""The element types that nkern stores, as NumPy dtypes."""

from typing import Any

import ml_dtypes
import numpy as np

from nkern.errors import DTypeError

DType = np.dtype[Any]
DTypeLike = Any
"""A name such as "bfloat16", or a NumPy, torch or JAX dtype."""

FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)

FLOATS = (FLOAT32, FLOAT16, BFLOAT16, FLOAT64)
INTEGERS = (INT32, INT64, UINT8)
STORED = FLOATS + INTEGERS
HELD = (*STORED, BOOL)
"""What an Array may hold. To a kernel a bool is a uint8, and no cast makes one."""


def as_dtype(spec: DTypeLike, subject: str, allowed: tuple[DType, ...] = STORED, reason: str = "") -> DType:
    """The dtype that `spec` names, which must be `allowed`. `subject` opens the error message, as in "copy: dtype"."""
    dtype = _named(spec)
    if dtype is not None and dtype in allowed:
        return dtype
    if dtype is not None and not dtype.isnative:
        reason = " in this machine's byte order; nkern.asarray converts an array"
    raise DTypeError(f"{subject} is {spec if dtype is None else dtype}, expected {listed(allowed)}{reason}")


def element_type(spec: DTypeLike, subject: str) -> DType:
    """An array's dtype, stored or not: only the op knows which ones to ask for in its place."""
    dtype = _named(spec)
    if dtype is None or not dtype.itemsize:
        raise DTypeError(f"{subject} is {spec}, which no op takes")
    return dtype


def _named(spec: DTypeLike) -> DType | None:
    name = str(spec).removeprefix("torch.") if type(spec).__module__ == "torch" else spec
    try:
        return None if name is None else np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        return None


def arithmetic(dtype: DType) -> DType:
    """The dtype in which values of `dtype` are computed."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def listed(dtypes: tuple[DType, ...]) -> str:
    """The dtypes' names, as prose."""
    *rest, last = dict.fromkeys(dtype.name for dtype in dtypes)
    return f"{', '.join(rest)} or {last}" if rest else last
