"""A ring of stages in shared memory, which a producer fills and consumer warps empty, on Hopper."""

from numba import cuda

from nkern.cuda.params.hardware import MBARRIER_BYTES, WARP
from nkern.cuda.params.mma import Pipeline, Turn
from nkern.cuda.primitives.hopper import fence_proxy_async, mbarrier_arrive
from nkern.cuda.primitives.threads import mbarrier_expect_tx, mbarrier_init, mbarrier_wait, shared_memory, thread_index


@cuda.jit(device=True, forceinline=True)
def open_pipeline(pipeline: Pipeline, consumer_warps: int) -> None:
    """The block must then synchronise."""
    if thread_index() < pipeline.stages:
        mbarrier_init(full(pipeline, thread_index()), pipeline.writers)
        mbarrier_init(_empty(pipeline, thread_index()), consumer_warps * pipeline.readers)
        fence_proxy_async()


@cuda.jit(device=True, forceinline=True)
def await_empty(pipeline: Pipeline, turn: Turn) -> int:
    """The stage's address, once the producer may write to it."""
    mbarrier_wait(_empty(pipeline, turn.stage), turn.phase ^ 1)
    return stage_memory(pipeline, turn.stage)


@cuda.jit(device=True, forceinline=True)
def acquire(pipeline: Pipeline, turn: Turn) -> int:
    """The same, for a stage that is full when TMA has written all its bytes."""
    memory = await_empty(pipeline, turn)
    mbarrier_expect_tx(full(pipeline, turn.stage), pipeline.stage_bytes)
    return memory


@cuda.jit(device=True, forceinline=True)
def await_full(pipeline: Pipeline, turn: Turn) -> int:
    """The stage's address, once a consumer may read it."""
    mbarrier_wait(full(pipeline, turn.stage), turn.phase)
    return stage_memory(pipeline, turn.stage)


@cuda.jit(device=True, forceinline=True)
def release(pipeline: Pipeline, stage: int) -> None:
    """Every thread of the warp must be done with the stage."""
    if thread_index() % WARP < pipeline.readers:
        mbarrier_arrive(_empty(pipeline, stage))


@cuda.jit(device=True, forceinline=True)
def next_turn(pipeline: Pipeline, turn: Turn) -> Turn:
    return Turn(turn.stage + 1, turn.phase) if turn.stage + 1 < pipeline.stages else Turn(0, turn.phase ^ 1)


@cuda.jit(device=True, forceinline=True)
def stage_memory(pipeline: Pipeline, stage: int) -> int:
    return shared_memory() + pipeline.offset + stage * pipeline.stage_bytes


@cuda.jit(device=True, forceinline=True)
def full(pipeline: Pipeline, stage: int) -> int:
    """The mbarrier that counts a stage's bytes."""
    return stage_memory(pipeline, pipeline.stages) + 2 * MBARRIER_BYTES * stage


@cuda.jit(device=True, forceinline=True)
def _empty(pipeline: Pipeline, stage: int) -> int:
    return full(pipeline, stage) + MBARRIER_BYTES
