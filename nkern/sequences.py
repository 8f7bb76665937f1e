"""`Sequences`: how the rows of a packed batch divide into sequences, and whose state each one has."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from nkern.arrays import adapters, transfer
from nkern.arrays.array import Array
from nkern.arrays.layout import Layout
from nkern.core import hooks
from nkern.core.device import Device
from nkern.core.dtypes import INT32, UINT8
from nkern.errors import DTypeError, ShapeError

_MOST = 2**31 - 1


class Sequences:
    """Sequences of these `lengths`, laid end to end. Each keeps its state in its entry of `slots`.

    Lengths may be 0. Slots are distinct, and by default 0, 1, 2, ...

    >>> nk.Sequences([3, 0, 1], slots=[2, 5, 0])
    Sequences(lengths=[3, 0, 1], slots=[2, 5, 0])
    """

    def __init__(self, lengths: Iterable[int], slots: Iterable[int] | None = None) -> None:
        self._tables: dict[Device, tuple[Array, Array]] = {}
        self._tensors: dict[Any, Any] = {}
        """The table and the marks again, by their attribute's name and torch's device, for autograd to keep."""
        self._recorded_slots: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._set(*_checked("Sequences", lengths, slots))

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(self._lengths.tolist())

    @property
    def slots(self) -> tuple[int, ...]:
        return tuple(self._slots.tolist())

    def update(self, lengths: Iterable[int], slots: Iterable[int] | None = None) -> None:
        """Take as many new sequences, with as many tokens in all. A recorded graph sees them on its next replay."""
        if (recorder := hooks.recorder()) and recorder.graph in self._recorded_slots:
            raise RuntimeError(
                "Sequences.update: it would change the ops that nkern.capture has just recorded; "
                "use another Sequences, or update between replays"
            )
        new_lengths, new_slots = _checked("Sequences.update", lengths, slots)
        count, tokens, _ = self._sizes
        if (len(new_lengths), new_lengths.sum()) != (count, tokens):
            raise ShapeError(
                f"Sequences.update: lengths has {len(new_lengths)} entries that sum to {new_lengths.sum()}, "
                f"expected {count} that sum to {tokens}"
            )
        if (highest := new_slots.max(initial=-1)) >= (limit := min(self._recorded_slots.values(), default=_MOST)):
            raise ShapeError(
                f"Sequences.update: slots holds {highest}, expected less than the {limit} of a recorded graph's state"
            )
        self._set(new_lengths, new_slots)
        for table, _ in self._tables.values():
            self._upload(table)
        for (name, _), tensor in self._tensors.items():
            tensor.copy_(tensor.new_tensor(getattr(self, name)))

    def __len__(self) -> int:
        return len(self._lengths)

    def __repr__(self) -> str:
        return f"Sequences(lengths={list(self.lengths)}, slots={list(self.slots)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Sequences, (self.lengths, self.slots)

    def _set(self, lengths: np.ndarray, slots: np.ndarray) -> None:
        self._lengths, self._slots = lengths, slots
        self._table = np.stack([np.cumsum(lengths) - lengths, lengths, slots, 0 * slots], 1).astype(INT32)
        self._sizes = len(lengths), int(lengths.sum()), int(slots.max(initial=-1)) + 1
        used, self._marks = self._table[lengths > 0], np.tile(np.array([-1, 0], INT32), (self._sizes[1], 1))
        self._marks[used[:, 0]] = used[:, [2, 1]]

    def _check_rows(self, rows: int, op: str, name: str) -> None:
        if rows != (tokens := self._sizes[1]):
            raise ShapeError(f"{op}: the lengths of seqs sum to {tokens}, expected {name}'s {rows} rows")

    def _check_slots(self, shape: tuple[int, ...], op: str, name: str) -> None:
        if shape[0] < (slots := self._sizes[2]):
            raise ShapeError(f"{op}: slot {slots - 1} is out of range for {name} of shape {tuple(shape)}")

    def _note_use(self, slots: int = _MOST) -> None:
        """By an op that has so many slots."""
        if recorder := hooks.recorder():
            self._recorded_slots[recorder.graph] = min(slots, self._recorded_slots.get(recorder.graph, _MOST))

    def _tables_on(self, device: Device, slots: int = _MOST) -> tuple[Array, Array]:
        self._note_use(slots)
        if device not in self._tables:
            count, tokens, _ = self._sizes
            self._upload(both := Array._allocate(Layout.packed(device, INT32, (4 * count + 2 * tokens,))))
            views = both[: 4 * count].reshape(count, 4), both[4 * count :].reshape(tokens, 2)
            return self._tables.setdefault(device, views)
        return self._tables[device]

    def _upload(self, table: Array) -> None:
        """The marks follow the table in its memory."""
        words = np.concatenate([self._table.ravel(), self._marks.ravel()])
        if words.size:
            table._layout.device.upload(table._address, words.view(UINT8))


def _checked(subject: str, lengths: Any, slots: Any) -> tuple[np.ndarray, np.ndarray]:
    lengths = _counts(f"{subject}: lengths", lengths)
    slots = np.arange(len(lengths)) if slots is None else _counts(f"{subject}: slots", slots)
    if lengths.sum() > _MOST:
        raise ValueError(f"{subject}: lengths sum to {lengths.sum()}, expected at most {_MOST}")
    if len(slots) != len(lengths):
        raise ShapeError(f"{subject}: slots has {len(slots)} entries, expected {len(lengths)} like lengths")
    values, times = np.unique(slots, return_counts=True)
    if len(values) < len(slots):
        raise ValueError(f"{subject}: slots holds {values[times.argmax()]} more than once, expected distinct slots")
    return lengths, slots


def _counts(subject: str, given: Any) -> np.ndarray:
    if isinstance(given, np.ndarray):
        counts = given
    elif adapters.is_array(given):
        counts = transfer.to_numpy(given)
    else:
        counts = transfer.from_lists(list(given) if isinstance(given, Iterable) else given, subject)
    if counts.ndim != 1:
        raise ShapeError(f"{subject} has shape {counts.shape}, expected one axis")
    if counts.size and counts.dtype.kind not in "iu":
        raise DTypeError(f"{subject} is {counts.dtype}, expected integers")
    if wrong := counts[(counts < 0) | (counts >= _MOST)].tolist():
        raise ValueError(f"{subject} holds {wrong[0]}, expected 0 to {_MOST - 1}")
    return counts.astype(np.int64)
