"""Which clusters a GPU can run. Each lies in one GPC, which has fewer multiprocessors under MIG or on a small chip."""

import functools

from nkern.cuda.params.hardware import HOPPER, PORTABLE_CLUSTER
from nkern.cuda.runtime.kernel import Block, Loader, calling, shared_room
from nkern.jit.arguments import Address

_MOST_THREADS = 1024


def fits(loader: Loader, blocks: int) -> bool:
    most = 2 * PORTABLE_CLUSTER if loader.capability == HOPPER else PORTABLE_CLUSTER
    return blocks == 1 or (loader.capability >= HOPPER and blocks <= most and _driver_allows(loader, blocks))


@functools.cache
def _driver_allows(loader: Loader, blocks: int) -> bool:
    """It answers only for a given kernel. This one does nothing, in blocks as large as any row kernel's."""
    idle = calling("kernels.matmul.identity", (Address(0, 0),))
    block = Block(_MOST_THREADS, shared_bytes=shared_room(loader.capability), cluster=blocks)
    return loader.kernel(idle.signature, block).resident() > 0
