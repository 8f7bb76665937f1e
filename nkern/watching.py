"""How `capture` and `profile` get between an op and its launches, in the thread that opened them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from threading import get_ident
from typing import Any, Protocol

from nkern.targets import Device
from nkern.tasks import Launch


@dataclass(frozen=True)
class Call:
    """An op whose memory is all allocated."""

    name: str
    device: Device
    nbytes: int
    """Of its inputs and results."""
    launches: list[Launch]
    addresses: list[int]
    held: list[Any]
    """What keeps those addresses valid."""
    libraries: list[Any]
    """The adapter of each of those that the caller sees, or None."""
    given: int
    """How many of them the caller gave."""
    written: list[int]
    """The slots of its results and states."""

    def run(self, stream: int) -> None:
        for launch in self.launches:
            launch(self.addresses, stream)


class Watcher(Protocol):
    recorded_device: Device | None
    """The device whose ops do not run while it watches."""

    def is_watching(self) -> bool:
        """Whether it wants the ops that its thread runs just now."""

    def take(self, call: Call, stream: int) -> None:
        """Run `call`, or keep it for later."""


WATCHERS: dict[int, list[Watcher]] = {}
"""By thread, innermost last. It is nearly always empty, and that is all that an op has to see."""


@contextlib.contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    thread = get_ident()
    WATCHERS.setdefault(thread, []).append(watcher)
    try:
        yield
    finally:
        WATCHERS[thread].remove(watcher)
        if not WATCHERS[thread]:
            del WATCHERS[thread]


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """This thread's ops run at once, and no profile sees them."""
    hidden = WATCHERS.pop(get_ident(), None)
    try:
        yield
    finally:
        if hidden:
            WATCHERS[get_ident()] = hidden


def watchers() -> list[Watcher]:
    return [watcher for watcher in WATCHERS.get(get_ident(), ()) if watcher.is_watching()]


def recorder() -> Any:
    """The watcher that is recording a graph in this thread, if any."""
    return next((watcher for watcher in watchers() if watcher.recorded_device), None)


def hand_over(call: Call, stream: int) -> None:
    """To the graph if there is one, as nothing runs then; and otherwise to the innermost profile."""
    (recorder() or watchers()[-1]).take(call, stream)


def is_recording(device: Device) -> bool:
    return any(watcher.recorded_device is device for watcher in watchers())


def refuse_reading(device: Device, subject: str) -> None:
    if is_recording(device):
        raise RuntimeError(f"{subject} is read inside nkern.capture, where ops do not run; read it after a replay")
