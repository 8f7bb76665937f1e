"""The template of the time mixes' gradients, on one head of one sequence at a time.

A first pass along the sequence leaves checkpoints of the state. Then, for each chunk from the last, the states are
worked out again from its checkpoint and kept, and the gradient goes back through them.
"""

from typing import Any

from numba import njit

from nkern.cpu.params.rows import Line
from nkern.cpu.params.scan import CHECKPOINT, Batch, Heads, Replay, Replayed
from nkern.cpu.primitives.lines import own, seek
from nkern.cpu.primitives.memory import load, load_or, prefetch, store
from nkern.cpu.primitives.vector import INLINE, static_map
from nkern.cpu.templates.sequences import down, first_chunk, sequence


@njit(**INLINE)
def run_replay(
    chunk: int, batch: Batch, cut: Heads, advance: Any, retreat: Any, inputs: Any, outputs: Any, states: Any,
    work: Replay,
) -> None:  # fmt: skip
    """Call `advance(head, token, before, after)` and `retreat(head, token, before, d_state, gradients)`.

    `token` and `gradients` are tuples of rows of scratch. Each input and output is a Line and the number of its row.
    The inputs come in two tuples: those that the state depends on, and the rest.
    """
    history, tokens, rows = own(work.states, chunk), own(work.tokens, chunk), work.rows
    d_state, gradients = down(history, (CHECKPOINT + 1) * rows), _rows(tokens, work, CHECKPOINT)
    for item in range(chunk * cut.share, min((chunk + 1) * cut.share, cut.count * batch.count)):
        index, number = divmod(item, batch.count)
        first, length, slot = sequence(batch.table, batch.length, number)
        if not length:
            continue
        size, last = min(cut.size, cut.channels - index * cut.size), (length - 1) // CHECKPOINT
        head = Replayed(size, cut.lanes, work.register)
        # Either each thread has room for every sequence's checkpoints, or each head has, whichever are fewer.
        checkpoints = own(work.checkpoints, min(chunk, index))
        checkpoints = down(checkpoints, rows * first_chunk(batch.table, batch.length, number, CHECKPOINT))
        state, given = static_map(seek, states, (slot, (index,), size))
        _copy(head, rows, state, checkpoints)
        _copy(head, rows, given, d_state)
        for turn in range(2 * last + 1):
            is_replay, piece = turn >= last, min(turn, 2 * last - turn)
            start, count = first + piece * CHECKPOINT, min(length - piece * CHECKPOINT, CHECKPOINT)
            _copy(head, rows, down(checkpoints, piece * rows), history)
            for t in range(count):
                token, before = _rows(tokens, work, t), t * is_replay
                static_map(_gather, inputs[0], (head, start + t, index, token))
                if is_replay:
                    static_map(_gather, inputs[1], (head, start + t, index, token))
                after = (before + is_replay) * rows
                advance(head, token, down(history, before * rows), down(history, after))
            if not is_replay:
                _copy(head, rows, history, down(checkpoints, (piece + 1) * rows))
                continue
            for t in range(count - 1, -1, -1):
                retreat(head, _rows(tokens, work, t), down(history, t * rows), d_state, gradients)
                static_map(_scatter, outputs, (head, start + t, index, gradients))
        _copy(head, rows, d_state, given)


@njit(**INLINE)
def _rows(tokens: Line, work: Replay, t: int) -> tuple[Line, ...]:
    return static_map(_row, work.token_rows, (down(tokens, t * len(work.token_rows)),))


@njit(**INLINE)
def _row(number: int, first: Line) -> Line:
    return down(first, number)


@njit(**INLINE)
def _copy(head: Replayed, rows: int, source: Line | None, target: Line | None) -> None:
    """From no source come zeros."""
    if target is not None:
        for i in range(rows):
            (row,) = static_map(down, (source,), (i,))
            for j in range(0, head.size, head.lanes):
                store(down(target, i), j, load_or(row, j, 0.0))


@njit(**INLINE)
def _gather(given: tuple[Line, int], head: Replayed, t: int, index: int, token: Any) -> None:
    line = seek(given[0], t, (index,), head.size)
    for j in range(0, head.size, head.lanes):
        prefetch(line, j)  # A head's tokens lie too far apart for the processor to foresee the next.
        store(token[given[1]], j, load(line, j))


@njit(**INLINE)
def _scatter(output: tuple[Line, int], head: Replayed, t: int, index: int, gradients: Any) -> None:
    line = seek(output[0], t, (index,), head.size)
    for j in range(0, head.size, head.lanes):
        prefetch(down(line, -2), j)
        store(line, j, load(gradients[output[1]], j))
