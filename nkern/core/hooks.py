"""How `capture` and `profile` get between an op and its launches, in the thread that opened them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from threading import get_ident
from typing import Any, Protocol

from nkern.core.device import Device, Launch, Words


@dataclass(frozen=True)
class Call:
    """An op whose memory is all allocated."""

    name: str
    device: Device
    nbytes: int
    """Of its inputs and results."""
    launches: list[Launch]
    words: Words
    held: list[Any]
    """What keeps its addresses valid."""
    libraries: list[Any]
    """The adapter of each of those that the caller sees, or None."""
    given: int
    """How many of them the caller gave."""
    written: list[int]
    """The arguments that are its results and states."""

    def run(self, stream: int) -> None:
        for launch in self.launches:
            launch(self.words, stream)


class LaunchHook(Protocol):
    recorded_device: Device | None
    """The device whose ops do not run while it watches."""

    def is_active(self) -> bool:
        """Whether it wants the ops that its thread runs just now."""

    def take(self, call: Call, stream: int) -> None:
        """Run `call`, or keep it for later."""


HOOKS: dict[int, list[LaunchHook]] = {}
"""By thread, innermost last. It is nearly always empty, and that is all that an op has to see."""


@contextlib.contextmanager
def installed(hook: LaunchHook) -> Iterator[None]:
    thread = get_ident()
    HOOKS.setdefault(thread, []).append(hook)
    try:
        yield
    finally:
        HOOKS[thread].remove(hook)
        if not HOOKS[thread]:
            del HOOKS[thread]


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """This thread's ops run at once, and no profile sees them."""
    hidden = HOOKS.pop(get_ident(), None)
    try:
        yield
    finally:
        if hidden:
            HOOKS[get_ident()] = hidden


def active() -> list[LaunchHook]:
    return [hook for hook in HOOKS.get(get_ident(), ()) if hook.is_active()]


def recorder() -> Any:
    """The hook that is recording a graph in this thread, if any."""
    return next((hook for hook in active() if hook.recorded_device), None)


def hand_over(call: Call, stream: int) -> None:
    """To the graph if there is one, as nothing runs then; and otherwise to the innermost profile."""
    (recorder() or active()[-1]).take(call, stream)


def is_recording(device: Device) -> bool:
    return any(hook.recorded_device is device for hook in active())


def refuse_reading(device: Device, subject: str) -> None:
    if is_recording(device):
        raise RuntimeError(f"{subject} is read inside nkern.capture, where ops do not run; read it after a replay")
