"""Checks on a model's arguments, made before any state is touched."""

import contextlib
import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

import nkern as nk
from nkern.arrays import adapters
from nkern.core import hooks
from nkern.core.scalars import as_float, is_number
from nkern.errors import kind_of


def not_recording(op: str) -> None:
    """A call's uploads, downloads and bookkeeping on the host would happen once, and not at each replay."""
    if hooks.recorder():
        raise RuntimeError(f"{op}: it cannot be recorded, expected a call outside nkern.capture")


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """What makes a new model or state runs at once, even inside `nkern.capture`."""
    return hooks.suspended() if hooks.recorder() else contextlib.nullcontext()


def count(subject: str, value: Any, least: int = 0) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{subject} is {value!r}, expected an integer of at least {least}")
    return int(value)


def number(subject: str, value: Any, most: float = math.inf, least: float = 0) -> float:
    largest = float(np.finfo(np.float32).max)
    if not (is_number(value) and max(least, -largest) <= as_float(value) <= min(most, largest)):
        expected = f"0 to {most:g}" if most < math.inf else "a finite number" + " of at least 0" * (least == 0)
        raise ValueError(f"{subject} is {value!r}, expected {expected}")
    return float(value)


def _list_of(kind: str, subject: str, given: Any) -> list[Any]:
    items = nk.to_numpy(given).tolist() if adapters.is_array(given) else given
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise TypeError(f"{subject} is {kind_of(items)}, expected a list of {kind}")
    return list(items)


def integers(subject: str, given: Any) -> list[int]:
    items = _list_of("integers", subject, given)
    for item in dict(zip(map(type, items), items)).values():  # One of each type.
        if not isinstance(item, int | np.integer):
            raise TypeError(f"{subject} holds {kind_of(item)}, expected integers")
    return list(map(int, items))


def tokens(subject: str, given: Any, vocabulary: int) -> np.ndarray:
    found = integers(subject, given)
    if outside := [token for token in found if not 0 <= token < vocabulary]:
        raise ValueError(f"{subject} holds token {outside[0]}, expected 0 to {vocabulary - 1}, the model's vocabulary")
    return np.array(found, np.int32)


def prompts(subject: str, given: Any, vocabulary: int, may_be_empty: bool) -> list[np.ndarray]:
    given = _list_of("lists of tokens", subject, given)
    found = [tokens(f"{subject}[{index}]", prompt, vocabulary) for index, prompt in enumerate(given)]
    if not may_be_empty and 0 in (lengths := list(map(len, found))):
        raise ValueError(f"{subject}[{lengths.index(0)}] is empty, expected a last token to predict from")
    return found


def slots(subject: str, given: Any, available: int) -> list[int]:
    """One slot, or several."""
    found = integers(subject, [given] if isinstance(given, numbers.Integral) else given)
    if outside := [slot for slot in found if not 0 <= slot < available]:
        raise ValueError(f"{subject} names slot {outside[0]}, expected less than the state's {available}, from 0")
    return found
