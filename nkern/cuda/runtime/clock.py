"""The GPU's own clock."""

from collections.abc import Callable

from cuda.bindings import driver as cu

from nkern.cuda.runtime.driver import Context


class Stopwatch:
    """The time between two events, on either side of some work."""

    def __init__(self, context: Context, run: Callable[[], None], stream: int) -> None:
        self._context = context
        self._events: list[object] = []
        self._events += [context.call(cu.cuEventCreate, 0) for _ in range(2)]
        context.call(cu.cuEventRecord, self._events[0], stream)
        run()
        context.call(cu.cuEventRecord, self._events[1], stream)

    def read(self) -> float:
        self._context.call(cu.cuEventSynchronize, self._events[1])
        return self._context.call(cu.cuEventElapsedTime, *self._events) / 1e3

    def __del__(self) -> None:
        for event in self._events:
            self._context.release("cuEventDestroy", event)
