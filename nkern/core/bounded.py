"""A cache that cannot grow without end."""

from collections import OrderedDict
from typing import TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


class BoundedDict(OrderedDict[_K, _V]):
    """It forgets its oldest entry to make room. Reading costs what a dict's does, which an LRU cache's would not."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def put(self, key: _K, value: _V) -> _V:
        if len(self) >= self._most:
            self.popitem(last=False)
        self[key] = value
        return value
