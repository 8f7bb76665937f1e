"""XLA's own memory, as an op meets it in a compiled program."""

import threading
from typing import Any

from nkern.arrays import adapters, dlpack
from nkern.arrays.array import Array
from nkern.arrays.libraries import Description, Own


class Buffer(Array):
    """It is valid until the callback returns, for work on XLA's stream."""

    __slots__ = ()


class _Xla(Own, threading.local):
    has_current_stream = True
    current = 0

    def probe(self, array: Array) -> tuple[Description, int]:
        description, address = super().probe(array)
        return (*description, Buffer), address

    def stream(self, array: Any, index: int) -> int:
        return self.current


_XLA = _Xla()
adapters.LIBRARIES[Buffer], adapters.PROBES[Buffer] = _XLA, _XLA.probe


def lent(context: Any, buffers: tuple[Any, ...]) -> list[Buffer | None]:
    """The buffers as arrays, whose ops go to the stream of this thread's callback."""
    arrays = [None if x is None else Buffer._over(*dlpack.described(x.__dlpack__(), "XLA's buffer")) for x in buffers]
    _XLA.current = context.stream if any(x is not None and x._layout.device.has_streams for x in arrays) else 0
    return arrays
