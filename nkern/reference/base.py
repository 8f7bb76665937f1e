"""What every reference uses."""

from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray
Maybe = np.ndarray | None
Curve = Callable[..., Array]


def wide(x: Any) -> Array:
    return np.asarray(x).astype(np.float64)


def wide_or(array: Maybe, default: float, offset: float = 0.0) -> Any:
    return default if array is None else wide(array) + offset
