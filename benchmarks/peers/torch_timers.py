"""Timers for the devices on which torch can run beside nkern, on the same memory."""

import gc
import time
from functools import cache, partial

import numpy as np
import torch

import nkern as nk
from nkern.bench.timer import AnyArray, Call, Name, Timer

_JAX_REST = 0.1  # Seconds. Its threads are busy for a while after a result is ready, and would slow the next peer.


def as_tensor(array: AnyArray) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(nk.asarray(array))
    if array.dtype == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class CpuTimer(Timer):
    """nkern is given NumPy arrays, and torch tensors over them."""

    rounds = 9
    batch_seconds = 0.003

    def fetch(self, array: AnyArray) -> np.ndarray:
        return as_tensor(array).float().cpu().numpy()

    def seconds(self, call: Call, repeats: int) -> float:
        if not hasattr(call, "wait"):
            return super().seconds(call, repeats)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        call.wait()
        seconds = time.perf_counter() - start
        time.sleep(_JAX_REST)
        return seconds / repeats

    def copies(self, x: AnyArray) -> list[Call]:
        return [*super().copies(x), partial(torch.empty_like(as_tensor(x)).copy_, as_tensor(x))]


class BlasTimer(CpuTimer):
    """For comparisons with matrix libraries, whose threads spin after a call and would slow whoever came next."""

    rounds = 5
    batch_seconds = 0.05
    rest_seconds = 0.1

    def seconds(self, call: Call, repeats: int) -> float:
        time.sleep(self.rest_seconds)
        return super().seconds(call, repeats)


class CudaTimer(CpuTimer):
    """Both are given torch tensors, which only torch's kernels make and read, and are timed by events."""

    rounds = 5
    batch_seconds = 0.0007

    def put(self, host: np.ndarray) -> torch.Tensor:
        return as_tensor(host).to(self.device)

    def gather(self, host: np.ndarray, rows: np.ndarray) -> torch.Tensor:
        return self.put(host)[self.put(rows)]

    def seconds(self, call: Call, repeats: int) -> float:
        if hasattr(call, "wait"):  # Its work is on another stream, and a long batch must hide the wait.
            torch.cuda.synchronize()
            return super().seconds(call, max(repeats, 100))
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        call()  # Keeps the GPU busy while the first timed call is queued.
        start.record()
        for _ in range(repeats):
            call()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3 / repeats

    def compare(self, calls: dict[Name, Call], graph_lengths: dict[Name, int] | None = None) -> dict[Name, float]:
        torch.cuda.empty_cache()  # Earlier graphs' memory is not used again, and cannot be freed while one records.
        return super().compare(calls, graph_lengths)

    def peak_bytes(self, call: Call) -> int:
        """Beyond what is allocated already."""
        gc.collect()  # What it freed during the call would hide as much of the peak.
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - before

    def recorded(self, call: Call, repeats: int) -> Call:
        """torch's graph, which takes any work on its current stream."""
        graph, stream = torch.cuda.CUDAGraph(), _recording_stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            call()  # cuBLAS sets up a workspace for each stream, which it cannot do while recording.
            stream.synchronize()
            graph.capture_begin()
            try:
                for _ in range(repeats):
                    call()
            finally:
                graph.capture_end()
        return graph.replay


@cache
def _recording_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
