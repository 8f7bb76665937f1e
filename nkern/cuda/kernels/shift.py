"""The token shift and its gradient. A thread has one vector of channels."""

from typing import Any

from numba import cuda

from nkern.cuda.params.layout import Matrix, Place
from nkern.cuda.params.scan import SequenceWork
from nkern.cuda.primitives.cursors import only
from nkern.cuda.primitives.layout import at, divided, moved, single
from nkern.cuda.primitives.memory import load, store
from nkern.cuda.primitives.threads import block_index, thread_index
from nkern.cuda.primitives.tile import constants
from nkern.cuda.templates.sequences import entry


@cuda.jit(device=True, forceinline=True)
def token_shift(
    batch: SequenceWork, vec: int, x: Matrix, state: Matrix, mix: Any, y: Matrix | None, shifts: Any, update: bool
) -> None:
    """The thread of a sequence's first token is the only one to touch its state. `mix` and `y` have a row a shift."""
    number = block_index() * batch.threads + thread_index()
    if number >= batch.count:
        return
    token, slot, channels = _place(batch, vec, number)
    kept = only(at(state, single(slot), channels), slot >= 0)
    if y is not None:
        previous = load(kept) + load(only(at(x, single(token - 1), channels), slot < 0))
        rows = Place(0, constants(shifts))
        share = load(at(moved(mix, token * mix.jumps[1]), rows, channels))
        mixed = share * load(at(x, single(token), channels)) + (1 - share) * previous
        store(at(moved(y, token * y.jumps[1]), rows, channels), mixed)
    if update and slot >= 0:
        store(kept, load(at(x, single(token + entry(batch.table, token, 1, batch.length.size) - 1), channels)))


@cuda.jit(device=True, forceinline=True)
def token_shift_bwd(batch: SequenceWork, vec: int, inputs: Any, outputs: Any) -> None:
    """A thread finishes the gradient of the token before its own, and a sequence's first that of its last."""
    number = block_index() * batch.threads + thread_index()
    if number >= batch.count:
        return
    (grad, x, mix, state), (d_x, d_mix, d_state) = inputs, outputs
    token, slot, channels = _place(batch, vec, number)
    other = single(token + (entry(batch.table, token, 1, batch.length.size) if slot >= 0 else 0) - 1)
    own, kept = load(at(grad, single(token), channels)), only(at(d_state, single(slot), channels), slot >= 0)
    previous = load(only(at(state, single(slot), channels), slot >= 0)) + load(only(at(x, other, channels), slot < 0))
    handed = (1 - load(at(mix, single(token), channels))) * own
    direct = load(at(mix, other, channels)) * load(at(grad, other, channels))
    store(at(d_mix, single(token), channels), (load(at(x, single(token), channels)) - previous) * own)
    store(at(d_x, other, channels), direct + (load(kept) if slot >= 0 else handed))
    store(kept, handed)


@cuda.jit(device=True, forceinline=True)
def _place(batch: SequenceWork, vec: int, number: int) -> tuple[int, int, Place]:
    """A thread's token, the slot of the sequence that it begins or -1, and its channels."""
    token, vector = divided(number, batch.parts)
    sequence, position = divided(token, batch.length)
    return token, entry(batch.table, token, 0, -1 if position else sequence), single(vector * vec)
