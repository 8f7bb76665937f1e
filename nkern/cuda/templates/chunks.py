"""The template of the time mixes' gradients along the keys, from checkpoints of the state and of its gradient.

Once the scans have found the values of each token's terms (see `Dots`), every key and every chunk between checkpoints
stands alone. A block takes some keys of one chunk, a warp two pieces of that, and a thread two keys of one piece. The
block passes over the values once, a slab at a time: it sums what each piece adds to the state and to its gradient,
carries the checkpoints to the pieces' edges, and multiplies those with the piece's values. What happens within a piece
then follows from those dot products and from the values' own, its Gram matrix. Decays are only ever multiplied.

A thread's Tiles have a number for each of its keys, in a vector for each token, or for each term and token. A warp's
are accumulators with a row for each key.
"""

from typing import Any

from numba import cuda

from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.matmul import WorkTile
from nkern.cuda.params.mma import QUAD
from nkern.cuda.params.scan import KEYS, LANE_KEYS, PIECE, SLAB, Chunks, Dots, Exchange, Piece, SequenceWork, Share
from nkern.cuda.params.views import Cursor, Tile
from nkern.cuda.primitives.cursors import shifted
from nkern.cuda.primitives.fetching import cp_async_wait_all, cp_async_zfill
from nkern.cuda.primitives.layout import divided, moved, over
from nkern.cuda.primitives.memory import load, regrouped, store, zeros
from nkern.cuda.primitives.mma import mma, mma_3xtf32
from nkern.cuda.primitives.threads import block_index, shared_memory, shfl_xor, sync_block, sync_warp, thread_index
from nkern.cuda.primitives.tile import (
    as_row,
    cut,
    filled,
    joined,
    ramp,
    rows_like,
    static_map,
    static_reduce,
    transposed,
    where,
    with_vec,
)
from nkern.cuda.templates.heads import added
from nkern.cuda.templates.scheduler import selected
from nkern.cuda.templates.sequences import chunk_tokens, ending

_SHARE = SLAB // QUAD  # A thread's values of a slab.
_WALKERS = KEYS * QUAD


@cuda.jit(device=True, forceinline=True)
def run_chunks(batch: SequenceWork, block: Chunks, terms: Any, gradients: Any, inputs: Any, outputs: Any) -> None:
    """`terms(*inputs)` gives the decay, `keys` and `d_keys`, and `gradients(dots, *inputs)` a tuple for the outputs.

    Each input is a Share and its transform.
    """
    number, group = divided(block_index(), block.groups)
    chunk, head = divided(number, batch.parts)
    start, stop = chunk_tokens(batch, block.sequences, chunk, block.interval)
    if start >= stop:
        return
    work = WorkTile(chunk, head, 0, 0, group * KEYS, start, stop)
    piece, slab, walk = block.piece, block.slab, block.walk
    static_map(_fetch, block.copies, (work, 0, 0))
    _post_terms(piece, terms(*static_map(_by_key, inputs, (work,))))
    pieces, buffer = (_opened(0, block.exchange), _opened(1, block.exchange)), 0
    for column in range(0, block.size, SLAB):
        checkpoints = static_map(_checkpoint, block.checkpoints, (work, column))
        cp_async_wait_all(piece.decay.matrix.spec)
        sync_block()
        if column + SLAB < block.size:
            static_map(_fetch, block.copies, (work, column + SLAB, block.buffer_bytes - buffer))
        static_map(_post_added, pieces, (slab.edges, slab.product, slab.columns, buffer))
        sync_block()
        if thread_index() < _WALKERS:
            static_reduce(_carried, walk.pieces, checkpoints[0], (walk.edges[0], walk.decays))
            static_reduce(_carried, walk.pieces[::-1], checkpoints[1], (walk.edges[1], walk.decays))
        sync_block()
        pieces = static_map(_with_dots, pieces, (slab.edges, slab.product, slab.rows, buffer))
        buffer = block.buffer_bytes - buffer
    given = static_map(_by_key, inputs, (work,))  # Again, as registers were short.
    sync_block()
    static_map(_post_dots, pieces, (block.exchange,))
    sync_warp()
    static_map(_write, outputs, (gradients(_within_piece(piece, terms(*given)), *given), work))


@cuda.jit(device=True, forceinline=True)
def _post_terms(piece: Piece, terms: Any) -> None:
    """The keys of the state's terms, decayed to the end of the piece, and those of the gradient's, to its start."""
    decay, keys, d_keys = terms
    one, nothing = filled(_row(decay, 0), 1.0), filled(decay, 0.0)
    before, after = _scanned(piece.steps, decay, nothing, one), _scanned(piece.steps[::-1], decay, nothing, one)
    _put(piece.sides[0], 0, joined(static_map(_times, keys, (after,))))
    _put(piece.sides[1], 0, joined(static_map(_times, d_keys, (before,))))
    _put(piece.decay, 0, _row(decay * after, 0))
    sync_warp()


@cuda.jit(device=True, forceinline=True)
def _opened(which: int, exchange: Exchange) -> Any:
    """One of the warp's pieces: which it is, its keys for each side, and its sums so far."""
    keys, d_keys = transposed(_get(exchange.sides[0], which)), transposed(_get(exchange.sides[1], which))
    both, gram = zeros(_smem(exchange.both, 0, 0, 0)), zeros(_smem(exchange.gram, 0, 0, 0))
    return which, (keys, d_keys), (filled(keys, 0.0), filled(keys, 0.0), both, gram)


@cuda.jit(device=True, forceinline=True)
def _post_added(piece: Any, edges: Any, product: Any, columns: Any, buffer: int) -> None:
    which, (keys, d_keys), _ = piece
    values = transposed(joined(static_map(_columns, columns[0], (which, buffer))))
    _put(edges[0], which, product(zeros(_smem(edges[0], 0, 0, 0)), keys, values))
    d_values = transposed(joined(static_map(_columns, columns[1], (which, buffer))))
    _put(edges[1], which, product(zeros(_smem(edges[1], 0, 0, 0)), d_keys, d_values))


@cuda.jit(device=True, forceinline=True)
def _carried(piece: int, state: Tile, edges: Share, decays: Share) -> Tile:
    """Replaces what a piece adds by what it starts from."""
    following = _get(decays, piece) * state + _get(edges, piece)
    _put(edges, piece, state)
    return following


@cuda.jit(device=True, forceinline=True)
def _with_dots(piece: Any, edges: Any, product: Any, rows: Any, buffer: int) -> Any:
    """The sums are of the state times `d_values`, the gradient times `values`, the two edges, and the two values."""
    which, keys, (past, future, both, gram) = piece
    state, values = _get(edges[0], which), joined(static_map(_rows, rows[0], (which, buffer)))
    gradient, d_values = _get(edges[1], which), joined(static_map(_rows, rows[1], (which, buffer)))
    past, future = product(past, state, d_values), product(future, gradient, values)
    both = both + added(cut(transposed(state * gradient), 1))
    return which, keys, (past, future, both, product(gram, values, d_values))


@cuda.jit(device=True, forceinline=True)
def _post_dots(piece: Any, exchange: Exchange) -> None:
    which, _, (past, future, both, gram) = piece
    _put(exchange.sides[0], which, transposed(past))
    _put(exchange.sides[1], which, transposed(future))
    _put(exchange.both, which, both)
    _put(exchange.gram, which, gram)


@cuda.jit(device=True, forceinline=True)
def _within_piece(piece: Piece, terms: Any) -> Dots:
    """Moves each dot product from the piece's edge to its own token."""
    decay, keys, d_keys, steps = terms[0], joined(terms[1]), joined(terms[2]), piece.steps
    past, future, both = _get(piece.sides[0], 0), _get(piece.sides[1], 0), added(cut(_get(piece.both, 0), 1))
    both = _scanned(steps, decay, added(cut(keys * future, PIECE)), both)
    past, both = static_reduce(_forwards, steps, (past, both), (steps, piece.terms, piece.row, decay, keys, d_keys))
    future = static_reduce(_backwards, steps[::-1], future, (piece.terms, piece.column, decay, d_keys))
    return Dots(cut(past, PIECE), cut(future, PIECE), both, cut(_get(piece.diagonal, 0), PIECE))


@cuda.jit(device=True, forceinline=True)
def _forwards(token: int, dots: Any, steps: Any, terms: Any, gram: Share, decay: Tile, keys: Tile, d_keys: Tile) -> Any:
    """From this token's row on, `past` is for the state before it. `both` has been for the piece's last gradient."""
    past, both = dots
    later = _scanned(steps[::-1], decay, added(cut(d_keys * past, PIECE)), _row(both, token))
    moved_on = static_reduce(_add_row, terms, _row(decay, token) * past, (token, keys, gram))
    return where(ramp(past) & PIECE - 1 > token, moved_on, past), where(ramp(both) == token, later, both)


@cuda.jit(device=True, forceinline=True)
def _backwards(token: int, future: Tile, terms: Any, gram: Share, decay: Tile, d_keys: Tile) -> Tile:
    moved_on = static_reduce(_add_column, terms, _row(decay, token) * future, (token, d_keys, gram))
    return where(ramp(future) & PIECE - 1 < token, moved_on, future)


@cuda.jit(device=True, forceinline=True)
def _add_row(term: int, dots: Tile, token: int, keys: Tile, gram: Share) -> Tile:
    return dots + _row(keys, term + token) * with_vec(load(_smem(gram, 0, term + token, 0)), 1)


@cuda.jit(device=True, forceinline=True)
def _add_column(term: int, dots: Tile, token: int, keys: Tile, gram: Share) -> Tile:
    return dots + _row(keys, term + token) * load(_smem(gram, 0, 0, term + token))


@cuda.jit(device=True, forceinline=True)
def _scanned(steps: Any, decay: Tile, terms: Tile, start: Tile) -> Tile:
    """`x = decay * x + terms` for each token in turn. A token's row is `x` before its own step."""
    return static_reduce(_scan_step, steps, (start, decay), (decay, terms))[1]


@cuda.jit(device=True, forceinline=True)
def _scan_step(token: int, state: tuple[Tile, Tile], decay: Tile, terms: Tile) -> tuple[Tile, Tile]:
    x, rows = state
    return _row(decay, token) * x + _row(terms, token), where(ramp(rows) == token, x, rows)


@cuda.jit(device=True, forceinline=True)
def _row(tile: Tile, index: int) -> Tile:
    return cut(tile, 1)[index]


@cuda.jit(device=True, forceinline=True)
def _times(tile: Tile, factor: Tile) -> Tile:
    return tile * factor


@cuda.jit(device=True, forceinline=True)
def _smem(share: Share, piece: int, row: int, column: int) -> Cursor:
    """The last of a Matrix's jumps leads to the next piece."""
    return over(moved(share.matrix, shared_memory() + piece * share.matrix.jumps[2]), share.layout, row, column)


@cuda.jit(device=True, forceinline=True)
def _get(share: Share, piece: int) -> Tile:
    return load(_smem(share, piece, 0, 0))


@cuda.jit(device=True, forceinline=True)
def _put(share: Share, piece: int, tile: Tile) -> None:
    store(_smem(share, piece, 0, 0), tile)


@cuda.jit(device=True, forceinline=True)
def _rows(share: Share, which: int, buffer: int) -> Tile:
    return as_row(load(shifted(_smem(share, which, 0, 0), buffer)))


@cuda.jit(device=True, forceinline=True)
def _columns(share: Share, which: int, buffer: int) -> Tile:
    return with_vec(load(shifted(_smem(share, which, 0, 0), buffer)), 2)


@cuda.jit(device=True, forceinline=True)
def _tokens(share: Share, work: WorkTile, column: int) -> Cursor:
    """Past the end of the sequence there are zeros, which change neither the state nor its gradient."""
    matrix = ending(moved(share.matrix, work.head * share.matrix.jumps[1]), work.stop)
    return over(matrix, share.layout, work.start, column)


@cuda.jit(device=True, forceinline=True)
def _fetch(copy: tuple[Share, Share], work: WorkTile, column: int, buffer: int) -> None:
    cp_async_zfill(_tokens(copy[0], work, column), shifted(_smem(copy[1], 0, 0, 0), buffer))


@cuda.jit(device=True, forceinline=True)
def _checkpoint(share: Share, work: WorkTile, column: int) -> Tile:
    return with_vec(load(over(selected(share.matrix, work), share.layout, work.column, column)), _SHARE)


@cuda.jit(device=True, forceinline=True)
def _by_key(given: tuple[Share, Any], work: WorkTile) -> Tile:
    share, transform = given
    return transform(with_vec(load(_tokens(share, work, work.column)), LANE_KEYS))


@cuda.jit(device=True, forceinline=True)
def _write(output: Share, results: Any, work: WorkTile) -> None:
    place = _tokens(output, work, work.column)
    store(place, regrouped(results[output.number], place))


@cuda.jit(device=True, forceinline=True)
def on_tensor_cores(sums: Tile, a: Tile, b: Tile) -> Tile:
    """A primitive cannot be a kernel's argument."""
    return mma_3xtf32(sums, a, b)


@cuda.jit(device=True, forceinline=True)
def plainly(sums: Tile, a: Tile, b: Tile) -> Tile:
    """The same in any dtype, on any GPU. A thread takes each quarter of K in turn, from the threads that hold it."""
    lane = thread_index() % WARP
    for distance in range(QUAD):
        source = lane % QUAD * 2 * QUAD + (lane ^ distance) % QUAD
        even, odd = shfl_xor(b, lane ^ source), shfl_xor(b, lane ^ source + QUAD)
        rows = rows_like(transposed(joined((transposed(even), transposed(odd)))), joined((b, b)))
        sums = mma(sums, shfl_xor(a, distance), rows)
    return sums
