"""The twin of `nkern.cuda.primitives.threads`, on the simulator's threads."""

import contextlib
import threading

from nkern.cuda.params.hardware import WARP

_thread = threading.current_thread


class BlockState:
    """What a block's threads have in common. Shared memory starts as NaN."""

    def __init__(self, block):
        self.shared = bytearray(b"\xff" * block.shared_bytes)
        self.failed = False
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


def _needs_clusters(*_):
    raise AssertionError("a kernel for a GPU without clusters used one")


cluster_wait = mbarrier_wait = mbarrier_expect_tx = cluster_arrive = mbarrier_init = st_async = _needs_clusters
