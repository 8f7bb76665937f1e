"""The twin of `nkern.cuda.primitives.hopper`. Copies and products finish as they start, and lines are not swizzled."""

import ctypes
import threading

import numpy as np

from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.mma import BOX, LINE_BYTES, QUAD, WARPGROUP
from tests.targets.cuda.simulator.memory import check_bounds
from tests.targets.cuda.simulator.threads import mbarrier_expect_tx, pooled, sync_warp, thread_index, wait_until


def _state():
    return threading.current_thread().state


def _nothing(*_):
    pass


fence_proxy_async = prefetch_tensor_map = tma_prefetch = tma_store_wait = _nothing
tma_store_commit = take_registers = give_registers = _nothing
wgmma_wait_previous = sync_warp


def swizzle_of(line_offset, bits):
    return 0 * line_offset


def settled(tile):
    return tile


def wgmma_wait(sums):
    sync_warp()
    return sums


def elect_one():
    return thread_index() % WARP == 0


def mbarrier_arrive(address):
    mbarrier_expect_tx(address, 0)


cp_async_arrive = mbarrier_arrive


def barrier_sync(name, threads):
    state = _state()
    with state.changed:
        count = state.arrivals[name] = state.arrivals.get(name, 0) + 1
        if count % threads == 0:
            state.changed.notify_all()
    wait_until(lambda: state.arrivals[name] >= count + -count % threads)


def tensor_map(number):
    return number.value


def _deliver(target, mbarrier, data):
    assert target + len(data) <= len(_state().shared), "out of bounds"
    _state().shared[target : target + len(data)] = data
    mbarrier_expect_tx(mbarrier, -len(data), arrivals=0)


def _read(address, nbytes):
    assert address % 16 == 0, "a misaligned access"
    check_bounds(address, nbytes)
    return ctypes.string_at(address, nbytes)


def bulk_load(target, mbarrier, source, nbytes):
    assert target % 16 == nbytes % 16 == 0, "a misaligned access"
    _deliver(target, mbarrier, _read(source, nbytes))


def tma_load(target, mbarrier, number, column, row, *outer):
    address, sizes, strides, box = _state().maps[number]
    line_bytes = 2 * box[0]
    assert target % (8 * line_bytes if line_bytes <= LINE_BYTES else LINE_BYTES) == 0, "a misaligned access"

    def line(*place):
        if not all(0 <= index < size for index, size in zip((column, *place), sizes)):
            return b""
        return _read(address + 2 * column + int(np.dot(place, strides)), 2 * min(sizes[0] - column, box[0]))

    _deliver(target, mbarrier, b"".join(line(row + step, *outer).ljust(line_bytes, b"\0") for step in range(box[1])))


def tma_store(source, number, column, row, *outer):
    address, sizes, strides, box = _state().maps[number]
    nbytes = 2 * min(sizes[0] - column, box[0])
    for step in range(min(box[1], sizes[1] - row) if nbytes > 0 else 0):
        target = address + 2 * column + int(np.dot((row + step, *outer), strides))
        check_bounds(target, nbytes)
        ctypes.memmove(target, bytes(_state().shared[source + step * 2 * box[0] :][:nbytes]), nbytes)


def wgmma(sums, a, b, kind):
    spec, (warp, lane) = kind.value, divmod(thread_index() % WARPGROUP, WARP)
    row, quarter = divmod(lane, QUAD)

    def gathered(address, boxes, rows):
        k, rows = np.arange(spec.depth), np.asarray(rows)[:, None]
        line, along = (k, rows) if boxes.transposed else (rows, k)
        elements = np.frombuffer(_state().shared, spec.dtype, (len(_state().shared) - address) // 2, address)
        return elements[(along // BOX * boxes.lines + line) * BOX + along % BOX].astype(np.float32)

    if spec.a:
        left = gathered(a, spec.a, [16 * warp + row, 16 * warp + row + 8])
    else:
        quad = [theirs.reshape(2, -1, 2) for theirs in pooled(a)[QUAD * row : QUAD * (row + 1)]]
        left = np.concatenate(quad, 2).reshape(2, -1).astype(np.float32)
    columns = [first + 2 * quarter + element for first in range(0, 2 * sums.size, 8) for element in (0, 1)]
    products = (left @ gathered(b, spec.b, columns).T).reshape(2, -1, sums.shape[1]).swapaxes(0, 1).reshape(sums.shape)
    return sums + products if spec.accumulates else products
