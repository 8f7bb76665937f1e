"""Tokens a second of a seeded RWKV-7 model. Its two ways through the layers are checked against each other first."""

import sys
from pathlib import Path

import numpy as np

import nkern as nk
from nkern.bench.problem import require_close

from .base import DEVICES, Benchmark, unit

# asv imports the suite on its own. The repository goes last, so that the nkern being timed is still the one found.
sys.path.append(str(Path(__file__).parents[2]))

from benchmarks.rwkv import ours
from benchmarks.rwkv.inputs import CHECKED_TOKENS, Case

_FLOAT16_ERROR = 0.02
_WORK = {
    "decode": {"op": "decode", "tokens": 16},
    "batch of 8": {"op": "decode", "tokens": 8, "sequences": 8},
    "prompt": {"op": "prompt", "tokens": 128},
}


class Rwkv7(Benchmark):
    """0.1B weights, or a toy on a GPU that the CPU emulates."""

    params = (DEVICES, ["float16", "int8"], list(_WORK))
    param_names = ("device", "weights", "work")
    slow_to_set_up = True

    def prepare(self, weights: str, work: str) -> None:
        device, size = self.stand.device, "tiny" if self.stand.is_slow else "0.1B"
        quantize = weights if weights == "int8" else None
        self.case = case = Case(device=device, size=size, dtype="float16", quantize=quantize, **_WORK[work])
        whole = nk.to_numpy(ours.model_of(case).forward([case.prompt(CHECKED_TOKENS)]))
        require_close(ours.logits(case)[:1], whole.astype(np.float64), _FLOAT16_ERROR)

    @unit("tokens/s")
    def track_tokens_a_second(self, *parameters: object) -> float:
        return self.case.timed_tokens / getattr(ours, self.case.op)(self.case).seconds
