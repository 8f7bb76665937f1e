"""The steps in which channels do not mix. A thread has one run of them."""

from typing import Any

from nkern.cuda.activation import sigmoid
from nkern.cuda.cursors import only
from nkern.cuda.maths import exp
from nkern.cuda.memory import load, store
from nkern.cuda.products.places import at, divided, moved, selected, single
from nkern.cuda.products.records import Matrix, Place
from nkern.cuda.records import Tile
from nkern.cuda.scans.places import ending, entry, sequence_job
from nkern.cuda.scans.records import CHUNK, Batch
from nkern.cuda.threads import block_index, thread_index
from nkern.cuda.tile import at_least, carried, constants, each, inlined


@inlined
def token_shift(
    batch: Batch, lanes: int, x: Matrix, state: Matrix, mix: Any, y: Matrix | None, shifts: Any, update: bool
) -> None:
    """The thread of a sequence's first token is the only one to touch its state. `mix` and `y` have a row a shift."""
    number = block_index() * batch.threads + thread_index()
    if number >= batch.count:
        return
    token, run = divided(number, batch.parts)
    sequence, position = divided(token, batch.length)
    slot, channels = entry(batch.table, token, 0, -1 if position else sequence), single(run * lanes)
    kept = only(at(state, single(slot), channels), slot >= 0)
    if y is not None:
        previous = load(kept) + load(only(at(x, single(token - 1), channels), slot < 0))
        rows = Place(0, constants(shifts))
        share = load(at(moved(mix, token * mix.jumps[1]), rows, channels))
        mixed = share * load(at(x, single(token), channels)) + (1 - share) * previous
        store(at(moved(y, token * y.jumps[1]), rows, channels), mixed)
    if update and slot >= 0:
        store(kept, load(at(x, single(token + entry(batch.table, token, 1, batch.length.size) - 1), channels)))


@inlined
def time_mix_v4(batch: Batch, steps: Any, inputs: Any, constant: Any, state: Matrix, y: Matrix) -> None:
    """`inputs` are r, k and v, and `constant` the decay and the first token's bonus."""
    number = block_index() * batch.threads + thread_index()
    if number >= batch.count:
        return
    job = sequence_job(batch, number)
    channel, own, inputs_here = single(job.head), selected(state, job), each(ending, inputs, (job.stop,))
    w, u = each(_read, constant, (0, channel))
    sums = _read(own, 0, channel), _read(own, 1, channel), _read(own, 2, channel)
    for first in range(job.start, job.stop, CHUNK):
        sums = carried(_step_v4, each(_token, steps, (first, inputs_here, channel)), sums, (w, u, y, channel, job.stop))
    for row in range(3):
        store(at(own, single(row), channel), sums[row])


@inlined
def _read(matrix: Matrix, row: int, channel: Place) -> Tile:
    return load(at(matrix, single(row), channel))


@inlined
def _token(step: int, first: int, inputs: Any, channel: Place) -> Any:
    return first + step, each(_read, inputs, (first + step, channel))


@inlined
def _step_v4(token: Any, sums: Any, w: Tile, u: Tile, y: Matrix, channel: Place, stop: int) -> Any:
    row, (r, k, v) = token
    if row >= stop:
        return sums
    num, den, _ = _merged(sums, sums[2], u + k, v)
    store(at(y, single(row), channel), sigmoid(r, r) * num / den)
    return _merged(sums, sums[2] + w, k, v)


@inlined
def _merged(sums: Any, past: Tile, now: Tile, v: Tile) -> tuple[Tile, Tile, Tile]:
    peak = at_least(now, past)
    old, new = exp(past - peak), exp(now - peak)
    return old * sums[0] + new * v, old * sums[1] + new, peak
