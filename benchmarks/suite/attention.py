"""Attention, its gradients, and decoding from a paged cache."""

from functools import partial

import nkern as nk
from benchmarks.attention import Dense, Paged, Sizes

from .base import DEVICES, DTYPES, Job, Product, Weighed

_GROUP = 4


class Prompt(Product):
    """One causal sequence, with grouped heads."""

    params = (DEVICES, DTYPES, [64, 128], ["attention", "attention_bwd"])
    param_names = ("device", "dtype", "size", "op")

    def prepare(self, dtype: str, size: int, op: str) -> None:
        tokens, width = (length // 4 for length in self.timer.shape)
        kv_heads = max(width // (size * _GROUP), 1)
        problem = Dense(self.timer, Sizes(1, tokens, tokens, _GROUP * kv_heads, kv_heads, size), dtype, causal=True)
        results = problem.forward(return_lse=True)
        problem.check_forward(results[0])
        call, flops = partial(problem.forward, return_lse=True), problem.flops()
        if op == "attention_bwd":
            problem.check_backward(problem.backward)
            call = partial(nk.attention_bwd, problem.grad, problem.q, problem.k, problem.v, *results, causal=True)
            flops = problem.flops(backward=True) - flops
        self.job = Job(partial(call, out=call()), call, dtype, flops=flops)


class Decoding(Weighed):
    """A token for each of a batch of sequences, or for one long one."""

    params = (DEVICES, DTYPES, ["batch", "long"], ["paged_attention", "append_kv"])
    param_names = ("device", "dtype", "size", "op")

    def prepare(self, dtype: str, size: str, op: str) -> None:
        timer, (rows, width) = self.timer, self.timer.shape
        count, kv_heads = 16 if size == "batch" else 1, max(width // 512, 1)
        problem = Paged(timer, Sizes(count, 1, 4 * rows // count, _GROUP * kv_heads, kv_heads, 128), dtype)
        call = problem.checked()
        self.job = Job(partial(call, out=call()), call, dtype, problem.nbytes)
        if op == "append_kv":
            append = problem.appender()
            self.job = Job(append, append, dtype)
