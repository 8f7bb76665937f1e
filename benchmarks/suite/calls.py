"""What a call costs the host, as benchmarks/calls.py measures it."""

from benchmarks.calls import ARRAYS, NEW_COUNTS, OPS, calls_of
from nkern.bench.timer import Call

from .base import DEVICES, Benchmark, unit


class Host(Benchmark):
    params = (DEVICES, ARRAYS, list(OPS))
    param_names = ("device", "arrays", "op")

    def prepare(self, arrays: str, op: str) -> None:
        self.calls = calls_of(self.timer.device, arrays, op, 4 if self.timer.tiny else NEW_COUNTS)

    @unit("seconds")
    def track_repeated_call(self, *parameters: object) -> float:
        return self._fastest(self.calls.repeated())

    @unit("seconds")
    def track_new_scalar(self, *parameters: object) -> float:
        if not self.calls.scalar:
            raise NotImplementedError("the op has no scalar")
        return self._fastest(self.calls.new_scalar())

    @unit("seconds")
    def track_new_rows_mean(self, *parameters: object) -> float:
        return self.calls.row_counts["new rows, mean"]

    @unit("seconds")
    def track_new_rows_median(self, *parameters: object) -> float:
        return self.calls.row_counts["new rows, median"]

    def _fastest(self, call: Call) -> float:
        repeats = self.calls.timer.batch_size(call)
        return min(self.calls.timer.seconds(call, repeats) for _ in range(self.timer.rounds))
