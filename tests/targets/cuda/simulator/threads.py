"""The twin of `nkern.cuda.primitives.threads`, on the simulator's threads."""

import contextlib
import ctypes
import threading
from dataclasses import dataclass

from nkern.cuda.params.hardware import WARP

_thread = threading.current_thread


class BlockState:
    """What a block's threads have in common. Shared memory starts as NaN."""

    def __init__(self, block, maps):
        self.maps = maps
        self.shared = bytearray(b"\xff" * block.shared_bytes)
        self.failed = False
        self.changed, self.mbarriers, self.arrivals = threading.Condition(), {}, {}
        self.offers = [None] * block.threads
        self.warps = [threading.Barrier(WARP, timeout=120) for _ in range(block.threads // WARP)]


@contextlib.contextmanager
def running(states):
    state = _thread().state = states[block_index()]
    try:
        yield
    except threading.BrokenBarrierError:
        if not state.failed:  # Otherwise the thread that failed has the story.
            raise
    except Exception:
        state.failed = True
        for warp in state.warps:
            warp.abort()
        with state.changed:
            state.changed.notify_all()
        raise


def thread_index():
    return _thread().threadIdx.x


def warp_index():
    return thread_index() // WARP


def block_index():
    return _thread().blockIdx.x


def sync_block():
    _thread().syncthreads()


def sync_warp():
    pooled(None)


def pdl_wait():
    """Kernels run one at a time."""


pdl_launch_dependents = pdl_wait


def shared_memory():
    return 0


def pooled(offer):
    """What each thread of the warp offers."""
    state, warp = _thread().state, thread_index() // WARP
    state.offers[thread_index()] = offer
    state.warps[warp].wait()
    offers = state.offers[warp * WARP : (warp + 1) * WARP]
    state.warps[warp].wait()
    return offers


def shfl_xor(tile, distance):
    return pooled(tile)[thread_index() % WARP ^ distance]


def warp_uniform(number):
    return pooled(number)[0]


def take_ticket(counter):
    """Blocks run one at a time, so the first takes them all."""
    word = ctypes.c_uint32.from_address(counter)
    word.value += 1
    return word.value - 1


def wait_until(condition):
    state = _thread().state
    with state.changed:
        assert state.changed.wait_for(lambda: state.failed or condition(), 120), "a deadlock"
    if state.failed:
        raise threading.BrokenBarrierError


@dataclass
class _Mbarrier:
    count: int
    arrived: int = 0
    pending_bytes: int = 0
    phase: int = 0


def mbarrier_init(address, count):
    assert address % 8 == 0
    assert address + 8 <= len(_thread().state.shared), "out of bounds"
    _thread().state.mbarriers[address] = _Mbarrier(count)


def mbarrier_expect_tx(address, nbytes, arrivals=1):
    state = _thread().state
    with state.changed:
        mbarrier = state.mbarriers[address]
        mbarrier.arrived += arrivals
        mbarrier.pending_bytes += nbytes
        if mbarrier.arrived == mbarrier.count and not mbarrier.pending_bytes:
            mbarrier.arrived, mbarrier.phase = 0, mbarrier.phase ^ 1
            state.changed.notify_all()


def mbarrier_wait(address, parity):
    wait_until(lambda: _thread().state.mbarriers[address].phase != parity)


def _needs_clusters(*_):
    raise AssertionError("a kernel for a GPU without clusters used one")


cluster_wait = cluster_arrive = st_async = _needs_clusters
