"""The numbers that ops take as options."""

import math
import numbers
from typing import Any

from nkern.core.dtypes import BFLOAT16, FLOAT64, DType
from nkern.core.symbolic import Symbol, apply

_BEYOND_FLOAT32 = 2.0**128 - 2.0**103


def is_number(value: Any) -> bool:
    return type(value) is float or isinstance(value, numbers.Real | BFLOAT16.type)


def as_float(number: Any) -> float:
    if isinstance(number, Symbol):
        return number if type(number.value) is float else apply(as_float, number)  # type: ignore[return-value]
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def storable(number: float, dtype: DType) -> float:
    """`struct` refuses a number that rounds to infinity."""
    if dtype == FLOAT64 or not (number >= _BEYOND_FLOAT32 or number <= -_BEYOND_FLOAT32):
        return number
    return math.inf if number > 0 else -math.inf
