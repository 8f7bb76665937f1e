"""The cosines and sines of rotary embeddings, with the usual ways to stretch them over a longer context."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nkern.arrays import transfer
from nkern.arrays.array import Array
from nkern.core.scalars import as_float, is_number
from nkern.errors import ShapeError, kind_of

__all__ = ["rope_tables"]

Scaling = Mapping[str, Any]


def rope_tables(
    length: int, dim: int, *, theta: float = 10000.0, scaling: Scaling | None = None, divisors: Any = None,
    device: str = "cpu",
) -> tuple[Array, Array]:  # fmt: skip
    """`(cos, sin)` of the angles `t * theta ** (-2 * i / dim)`, as float32 Arrays of (length, dim / 2).

    `dim` is the number of channels that turn. `scaling` is a `rope_parameters` dict of transformers, of type
    "default", "linear", "llama3" or "yarn". Its `rope_theta`, if it has one, takes the place of `theta`. `divisors`
    slows each frequency by a factor of its own, as a GGUF file's `rope_freqs.weight` does.

    >>> cos, sin = nk.rope_tables(3, 4, scaling={"rope_type": "linear", "factor": 2.0})
    >>> nk.to_numpy(sin)[2].round(3)
    array([0.841, 0.01 ], dtype=float32)
    """
    if not isinstance(length, numbers.Integral) or length < 0:
        raise ValueError(f"rope_tables: length is {length!r}, expected an integer of at least 0")
    if not isinstance(dim, numbers.Integral) or dim < 0 or dim % 2:
        raise ValueError(f"rope_tables: dim is {dim!r}, expected an even integer of at least 0")
    if not isinstance(scaling, Mapping | None):
        raise TypeError(f"rope_tables: scaling is {kind_of(scaling)}, expected a dict")
    given = {key: value for key, value in (scaling or {}).items() if value is not None}
    given = {"rope_theta": _positive("theta", theta), "original_max_position_embeddings": max(length, 1)} | given
    kind = given.get("rope_type", given.get("type", "default" if "factor" not in given else None))
    if not isinstance(kind, str) or kind not in _SLOWING:
        raise ValueError(f"rope_tables: scaling has type {kind!r}, expected 'default', 'linear', 'llama3' or 'yarn'")

    frequencies = _setting(given, "rope_theta") ** (-np.arange(0, dim, 2) / max(dim, 1))
    if slowing := _SLOWING[kind]:
        share = np.clip(slowing(frequencies, given), 0, 1)
        frequencies *= 1 - share + share / _setting(given, "factor")
    if divisors is not None:
        frequencies /= _checked_divisors(divisors, len(frequencies))
    angles, size = np.outer(np.arange(length), frequencies), _attention_factor(given) if kind == "yarn" else 1
    cos, sin = (transfer.asarray((size * f(angles)).astype(np.float32), device=device) for f in (np.cos, np.sin))
    return cos, sin


def _checked_divisors(divisors: Any, pairs: int) -> np.ndarray:
    found = transfer.to_numpy(transfer.asarray(divisors)).astype(np.float64)
    if found.shape != (pairs,):
        raise ShapeError(f"rope_tables: divisors has shape {found.shape}, expected {(pairs,)}, one for each pair")
    if wrong := found[~(found > 0)].tolist():
        raise ValueError(f"rope_tables: divisors holds {wrong[0]}, expected numbers above 0")
    return found


def _llama3(frequencies: np.ndarray, scaling: Scaling) -> np.ndarray:
    turns = frequencies * _setting(scaling, "original_max_position_embeddings") / math.tau
    low, high = _setting(scaling, "low_freq_factor"), _setting(scaling, "high_freq_factor")
    return (high - turns) / (high - low) if high > low else np.where(turns < low, 1.0, 0.0)


def _yarn(frequencies: np.ndarray, scaling: Scaling) -> np.ndarray:
    pairs, context = len(frequencies), _setting(scaling, "original_max_position_embeddings")
    if (theta := _setting(scaling, "rope_theta")) <= 1:
        raise ValueError(f"rope_tables: theta is {theta!r}, expected more than 1 with 'yarn'")

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(context / (turns * math.tau), theta)

    first, last = (pair_that_makes(_setting(scaling, *each)) for each in (("beta_fast", 32), ("beta_slow", 1)))
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return (np.arange(pairs) - first) / (last - first or 0.001)


_SLOWING: dict[str, Callable[[np.ndarray, Scaling], np.ndarray] | None] = {
    "default": None,
    "linear": lambda frequencies, _: np.ones_like(frequencies),
    "llama3": _llama3,
    "yarn": _yarn,
}
"""By type, the share of each frequency that is divided by the factor, before it is clipped to [0, 1]."""


def _attention_factor(scaling: Scaling) -> float:
    growth = 0.1 * math.log(max(_setting(scaling, "factor"), 1))
    usual = 1 + growth
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        usual = (1 + growth * _setting(scaling, "mscale")) / (1 + growth * _setting(scaling, "mscale_all_dim"))
    return _setting(scaling, "attention_factor", usual)


def _setting(scaling: Scaling, key: str, default: float | None = None) -> float:
    return _positive(f"scaling's {key}", scaling.get(key, default))


def _positive(name: str, value: Any) -> float:
    if not (is_number(value) and 0 < as_float(value) < math.inf):
        raise ValueError(f"rope_tables: {name} is {value!r}, expected a finite number above 0")
    return as_float(value)
