"""The warps of Hopper's kernels. A producer takes work tiles from a counter, and has TMA bring their rows.

Consumer warpgroups, with most of the registers, each multiply 64 of a tile's rows. Blocks stay until all is done, so
the next tile's rows arrive while they finish the last.
"""

from typing import Any

from numba import cuda

from nkern.cuda.params.attention import Batch, Piped, Roles, Schedule, Statistics, Work
from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.layout import Matrix
from nkern.cuda.params.mma import BOX, BOX_BYTES, WARPGROUP, Pipeline, Turn
from nkern.cuda.params.views import Cursor, Tile
from nkern.cuda.primitives.hopper import (
    bulk_load,
    elect_one,
    give_registers,
    mbarrier_arrive,
    settled,
    take_registers,
    tensor_map,
    tma_load,
)
from nkern.cuda.primitives.layout import at, moved, single
from nkern.cuda.primitives.memory import load_index, store_index
from nkern.cuda.primitives.threads import block_index, sync_block, take_ticket, thread_index, warp_index, warp_uniform
from nkern.cuda.primitives.tile import as_integer, as_tile, static_map
from nkern.cuda.templates.attention.gradients import statistics_of
from nkern.cuda.templates.attention.work import kv_head, next_step, work_of
from nkern.cuda.templates.pipeline import acquire, await_empty, await_full, full, next_turn, open_pipeline, release


@cuda.jit(device=True, forceinline=True)
def run_roles(
    roles: Roles, schedule: Schedule, held: tuple[Piped, Piped | None], streamed: tuple[Piped, Piped],
    statistics: tuple[Statistics, Pipeline] | None, pipelines: tuple[Pipeline, ...], consume: Any, given: Any,
) -> None:  # fmt: skip
    """On each work tile, consumers call `consume(work, tile's turn, step's turn, ...)` for the next step's turn.

    The `held` operands have the tile's rows, and the `streamed` ones and any statistics have those of each step. A
    tile has at least one step, even if its rows see nothing.
    """
    consumer_warps = roles.warpgroups * WARPGROUP // WARP
    static_map(open_pipeline, pipelines, (consumer_warps,))
    sync_block()
    if warp_index() < consumer_warps:
        take_registers(roles.consumer_registers)
        ticket, tile, step = Turn(0, 0), Turn(0, 0), Turn(0, 0)
        while True:
            number = warp_uniform(as_integer(load_index(_ticket(roles.ticket, await_full(roles.tickets, ticket)))))
            if number >= schedule.order.count:
                break
            release(roles.tickets, ticket.stage)
            step = consume(work_of(schedule, number), tile, step, schedule, held, streamed, statistics, given)
            ticket, tile = next_turn(roles.tickets, ticket), next_turn(held[0].pipeline, tile)
    else:
        give_registers(roles.producer_registers)
        if warp_index() == consumer_warps:
            _produce(roles, schedule, held, streamed, statistics)


@cuda.jit(device=True, forceinline=True)
def own_rows(memory: int) -> int:
    """Where this warpgroup's rows of a held operand start."""
    return memory + warp_index() * WARP // WARPGROUP * BOX_BYTES


@cuda.jit(device=True, forceinline=True)
def worked_out(tile: Tile, pipeline: Pipeline, turn: Turn) -> Tile:
    """`tile`, before the wait for a product that follows. `turn` must be a stage that this warp still holds.

    The assembler would move that wait above the arithmetic, but does not move it past the loop of an mbarrier.
    """
    tile = settled(tile)
    await_full(pipeline, turn)
    return tile


@cuda.jit(device=True, forceinline=True)
def _produce(roles: Roles, schedule: Schedule, held: Any, streamed: Any, statistics: Any) -> None:
    """The whole warp runs this, and one thread acts. Its numbers can then stay in the warp's uniform registers."""
    number, ticket, tile, step = block_index(), Turn(0, 0), Turn(0, 0), Turn(0, 0)
    count, batch, heads = schedule.order.count, schedule.batch, schedule.group.size if schedule.by_keys else 1
    while number < count:
        work = work_of(schedule, number)
        if work.row < work.row_stop:
            ticket = _announce(roles, ticket, number)
            static_map(_load, held, (tile, batch, work, work.head, work.row))
            head, column = work.head * heads if schedule.by_keys else kv_head(schedule, work), work.start
            tile, beyond = next_turn(held[0].pipeline, tile), head + heads
            while head < beyond:
                _load(streamed[0], step, batch, work, head, column)
                _load(streamed[1], step, batch, work, head, column)
                _load_statistics(statistics, step, work, head, column)
                step = next_turn(streamed[0].pipeline, step)
                head, column = next_step(schedule, work, head, column)
        number = count
        if roles.blocks < count and thread_index() % WARP == 0:
            number = roles.blocks + take_ticket(roles.counter)
        number = warp_uniform(number)
    _announce(roles, ticket, count)


@cuda.jit(device=True, forceinline=True)
def _announce(roles: Roles, turn: Turn, number: int) -> Turn:
    memory = await_empty(roles.tickets, turn)
    if elect_one():
        store_index(_ticket(roles.ticket, memory), as_tile(number))
        mbarrier_arrive(full(roles.tickets, turn.stage))
    return next_turn(roles.tickets, turn)


@cuda.jit(device=True, forceinline=True)
def _ticket(matrix: Matrix, memory: int) -> Cursor:
    return at(moved(matrix, memory), single(0), single(0))


@cuda.jit(device=True, forceinline=True)
def _load(operand: Piped, turn: Turn, batch: Batch, work: Work, head: int, token: int) -> None:
    tma, pipeline = operand.tma, operand.pipeline
    row, outer = _coordinates(batch.table, batch, work, token)
    if elect_one():
        memory, mbarrier = acquire(pipeline, turn), full(pipeline, turn.stage)
        for box in range(tma.boxes):
            target = memory + box * (pipeline.stage_bytes // tma.boxes)
            tma_load(target, mbarrier, tensor_map(tma.map), box * BOX, row, head * tma.heads, outer * tma.batches)


@cuda.jit(device=True, forceinline=True)
def _coordinates(table: Matrix | None, batch: Batch, work: Work, token: int) -> tuple[int, int]:
    """A packed array's map has a batch that ends at each row, so that TMA gives zeros past the end of any sequence."""
    sequence = work.sequence
    if table is None:
        return token, sequence.batch
    return token + batch.queries - sequence.queries, sequence.first + sequence.queries


@cuda.jit(device=True, forceinline=True)
def _load_statistics(piped: tuple[Statistics, Pipeline] | None, turn: Turn, work: Work, head: int, query: int) -> None:
    if piped is not None:
        statistics, pipeline = piped
        source, nbytes = statistics_of(statistics, work, head, query), statistics.shared.pitch
        if elect_one():
            memory, mbarrier = acquire(pipeline, turn), full(pipeline, turn.stage)
            for row in range(2):
                bulk_load(memory + row * nbytes, mbarrier, source.address + row * source.pitch, nbytes)


@cuda.jit(device=True, forceinline=True)
def run_clear(counters: Matrix) -> None:
    store_index(at(counters, single(0), single(thread_index())), as_tile(0))
