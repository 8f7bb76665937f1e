"""flash-linear-attention's chunked RWKV-7, from the package fla-core, with nkern's arguments."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from fla.ops.rwkv7 import chunk_rwkv7
from torch import Tensor
from triton.runtime import Autotuner, KernelInterface

from benchmarks.recurrences import STRONGEST_DECAY

_WARPS = 4


def _tuners() -> Iterator[Autotuner]:
    for name, module in list(sys.modules.items()):
        for kernel in vars(module).values() if name.startswith("fla.ops.") else ():
            while isinstance(kernel, KernelInterface):
                if isinstance(kernel, Autotuner):
                    yield kernel
                kernel = getattr(kernel, "fn", None)


@functools.cache
def _pin() -> None:
    """Its tuners would compile for many minutes. Each keeps one choice: the widest blocks, in the fewest stages."""

    def distance(config: Any) -> tuple[int, ...]:
        blocks = sum(size for size in config.kwargs.values() if isinstance(size, int))
        return abs(config.num_warps - _WARPS), config.num_stages, config.maxnreg is None, -blocks

    for tuner in _tuners():
        tuner.configs = [min(tuner.configs, key=distance)]


def _time_mix(r: Tensor, k: Tensor, v: Tensor, w: Tensor, a: Tensor, b: Tensor, state: Tensor, **options: Any) -> Any:
    _pin()
    return chunk_rwkv7(r, w, k, v, a, b, initial_state=state, output_final_state=True, **options)


FORMS: dict[str, Callable[..., Any]] = {
    "fla": _time_mix,
    "fla, bounded decay": functools.partial(_time_mix, lower_bound=STRONGEST_DECAY),
}
"""Promised a bound, it takes longer chunks and divides by their decays."""
