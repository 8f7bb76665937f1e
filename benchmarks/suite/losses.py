"""Cross-entropy, of logits and of a linear layer's."""

from functools import partial

from benchmarks.losses import Loss

from .base import DEVICES, DTYPES, Job, Weighed

_OPS = ["cross_entropy", "cross_entropy_bwd", "linear_cross_entropy", "linear_cross_entropy_bwd"]


class CrossEntropy(Weighed):
    """A vocabulary of eight times the model's width."""

    params = (DEVICES, DTYPES, _OPS)
    param_names = ("device", "dtype", "op")

    def prepare(self, dtype: str, op: str) -> None:
        rows, width = self.timer.shape
        sizes = (rows // 32, 8 * width, dtype, width // 8) if op.startswith("linear") else (rows // 8, 8 * width, dtype)
        loss = Loss(self.timer, *sizes)
        call = loss.backward() if op.endswith("_bwd") else loss.forward()
        self.job = Job(partial(call, out=call()), call, dtype)
