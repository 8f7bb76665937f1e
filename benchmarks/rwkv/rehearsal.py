"""Fills the cache of CUDA kernels from several processes, none of which touches the GPU.

Each plans the same work on two layers, and compiles its share of the kernels that it meets.
"""

import itertools
from typing import Any, Self

import numpy as np

from benchmarks.rwkv import ours
from benchmarks.rwkv.inputs import Case
from nkern.core import registry
from nkern.core.device import Launch
from nkern.cuda import device as cuda_device
from nkern.cuda.launch import Launcher
from nkern.cuda.runtime.kernel import Block
from nkern.jit.arguments import Signature


class _Share:
    """A loader, and every kernel that it returns."""

    def __init__(self, capability: int, multiprocessors: int, share: int, shares: int) -> None:
        self.capability, self.multiprocessors = capability, multiprocessors
        self._share, self._shares = share, shares
        self._numbers: dict[Any, int] = {}

    def kernel(self, signature: Signature, block: Block) -> Self:
        from nkern.cuda.runtime.loader import machine_code

        number = self._numbers.setdefault((signature, block.threads, block.min_blocks_per_sm), len(self._numbers))
        if number % self._shares == self._share:
            machine_code(signature, block, self.capability)
        return self

    def resident(self) -> int:
        return self.multiprocessors

    def bind(self, *_: Any) -> Launch:
        return lambda addresses, stream: None


class _Stage(Launcher):
    """A GPU whose memory is only addresses, and reads as zeros."""

    name = "cuda:0"

    def __init__(self, loader: _Share) -> None:
        self.loader, self._addresses = loader, itertools.count(1 << 40, 1 << 40)

    def allocate(self, nbytes: int, stream: int = 0) -> tuple[object, int]:
        return self, next(self._addresses)

    def download(self, address: int, host: np.ndarray) -> None:
        host[:] = 0

    def _ignore(self, *_: Any) -> Any:
        return None

    describe = clear = upload = synchronize = _ignore


def warm() -> None:
    import nkern.cuda.compiler  # noqa: F401


def compile_share(cases: list[Case], *loader: int) -> None:
    """`loader` is the GPU's capability and multiprocessors, this process's number, and how many there are."""
    registry._opened["cuda", 0], cuda_device.current = _Stage(_Share(*loader)), lambda: 0
    for case in cases:
        few = case._replace(layers=2, tokens=case.tokens if case.op in ("prompt", "scan") else 2)
        getattr(ours, "decode" if case.op == "memory" else case.op)(few)
