"""Ways to lay an array out in memory, and arrays placed so among guard values.

A layout takes a shape, and returns a shift from an aligned address and the strides, both in elements.
"""

import ctypes
import mmap

import numpy as np

import nkern as nk
from nkern.core import strides

_MARGIN = 256  # Elements of guard on each side, which keeps any target's alignment.
GUARD = 123


def packed(shape):
    return 0, strides.packed(shape, 1)


def shifted(shape):
    """Contiguous, at an odd offset."""
    return 1, strides.packed(shape, 1)


def pitched(shape):
    """The second half of a fused projection."""
    return shape[-1], strides.packed((*shape[:-1], 2 * shape[-1]), 1)


def ragged(shape):
    """Rows that each start at another alignment."""
    return 0, strides.packed((*shape[:-1], shape[-1] + 2 | 1), 1)


def stepped(shape):
    """Every other element along every axis, so that no two axes merge."""
    return 1, tuple(2 * stride for stride in strides.packed(tuple(2 * size + 1 for size in shape), 1))


def flipped(shape):
    return 0, tuple(-stride for stride in strides.packed(shape, 1))


def transposed(shape):
    return 0, strides.packed(shape[::-1], 1)[::-1]


def column_major(shape):
    """Each matrix of a batch transposed."""
    *batch, column, row = strides.packed((*shape[:-2], shape[-1], shape[-2]), 1)
    return 0, (*batch, row, column)


def heads(shape):
    """(batch, heads, tokens, size), as the middle third of attention's fused projection."""
    batches, count, tokens, size = shape
    batch, token, third, head, step = strides.packed((batches, tokens, 3, count, size), 1)
    return third, (batch, head, token, step)


def key_heads(shape):
    """The same with the last two axes swapped, as queries meet keys."""
    shift, (batch, head, token, step) = heads((*shape[:2], shape[3], shape[2]))
    return shift, (batch, head, step, token)


def channels_last(shape):
    batch, *spatial, channel = strides.packed((shape[0], *shape[2:], shape[1]), 1)
    return 0, (batch, channel, *spatial)


def same_rows(shape):
    """One row, broadcast."""
    return 0, (0,) * (len(shape) - 1) + (1,)


def same_columns(shape):
    """One column, broadcast."""
    return 0, (*strides.packed(shape[:-1], 1), 0)


VIEWS = (shifted, pitched, ragged, stepped, flipped, transposed)


class Placed:
    """`values` on a device as `array`, with `guard` before them, after them and in every gap."""

    def __init__(self, values, device, layout=packed, guard=GUARD):
        shift, steps = layout(values.shape)
        reaches = [max(size - 1, 0) * step for size, step in zip(values.shape, steps)]
        self._start = _MARGIN + shift - sum(reach for reach in reaches if reach < 0)
        self._shape, self._strides = values.shape, tuple(step * values.itemsize for step in steps)
        self._before = np.full(2 * _MARGIN + shift + sum(map(abs, reaches)) + 1, guard, values.dtype)
        self.values = self._view(self._before)
        """What the array first held: with a broadcast layout, only some of the values given."""
        self.values[...] = values
        self._memory = nk.asarray(self._before.copy(), device=device)
        first = self._memory[self._start :]
        geometry = first._layout._replace(shape=self._shape, strides=self._strides)
        self.array = nk.Array._over(geometry, first._address, first._owner)

    def read(self):
        """What the array holds now, having checked that nothing round it has changed."""
        after = np.array(nk.to_numpy(self._memory))
        values = self._view(after).copy()
        self._view(after)[...] = self.values
        changed = np.flatnonzero(bits(after) != bits(self._before)) - self._start
        assert not changed.size, f"{changed.size} guards were overwritten, at {changed[:8]} from the first element"
        return values

    def is_untouched(self):
        return np.array_equal(bits(nk.to_numpy(self._memory)), bits(self._before))

    def _view(self, memory):
        return np.ndarray(self._shape, memory.dtype, memory, self._start * memory.itemsize, self._strides)


def bits(values):
    return values.view(f"u{values.itemsize}")


def before_a_closed_page(values):
    room = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + room), mmap.PAGESIZE, 0) == 0
    moved = memory[room - values.nbytes : room].view(values.dtype).reshape(values.shape)
    moved[...] = values
    return moved
