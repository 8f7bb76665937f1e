"""The `rwkv` package. It reads its settings on import, so a process serves one device."""

import contextlib
import functools
import io
import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils import cpp_extension

from benchmarks.models import HEAD_SIZE, Checkpoint, Size
from benchmarks.peers.torch_timers import as_tensor
from nkern.bench.timer import Call

_STRATEGIES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_WARM_UPS = 4  # TorchScript watches a few calls before it fuses anything.

Step = Callable[[int], torch.Tensor]
"""From a token to the next one's logits."""


@functools.cache
def _package(device: str) -> Any:
    """On CUDA, this builds its kernel."""
    # With RWKV_JIT_ON=0 version 7 is still scripted, but the older ones are not, so their extension can go unbuilt.
    os.environ.update(RWKV_V7_ON="1", RWKV_JIT_ON="0", RWKV_CUDA_ON=str(int(device == "cuda")))
    if device == "cuda":
        os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
    load = cpp_extension.load

    def build(name: str, **options: Any) -> None:
        if name != "wkv_cuda":
            load(name=name, **options | {"verbose": False})

    with contextlib.redirect_stdout(io.StringIO()), mock.patch.object(cpp_extension, "load", build):
        from rwkv import model
    return model


class Model:
    def __init__(self, size: Size, device: str, dtype: str) -> None:
        self._size, self._device, package = size, device, _package(device)
        tensors = {name: torch.from_dlpack(x) for name, x in Checkpoint(size, device, dtype).items()}
        with mock.patch.object(torch, "load", lambda *_, **__: tensors), contextlib.redirect_stdout(io.StringIO()):
            self._model = package.RWKV("seeded", f"{device} {_STRATEGIES[dtype]}")

    def decode(self, steps: int) -> tuple[np.ndarray, float]:
        """The logits after `size.prompt()`, and the time of a greedy step, whose token is fetched."""
        step, times = self._graph_step() if self._device == "cuda" else self._eager_step(), []
        for token in self._size.prompt():
            logits = step(token).float().cpu().numpy()
        for _ in range(steps + 2):
            token = int(step(token).argmax())
            times.append(time.perf_counter())
        return logits[None], float(np.median(np.diff(times[1:])))

    def prompt(self, tokens: int) -> tuple[np.ndarray, Call]:
        """Its last logits, and the call that gave them."""
        call = functools.partial(self._model.forward, self._size.prompt(tokens), None)
        for _ in range(_WARM_UPS if self._device == "cuda" else 1):
            logits, _ = call()
        return logits.float().cpu().numpy()[None], call

    def _eager_step(self) -> Step:
        state = self._model.generate_zero_state()

        def step(token: int) -> torch.Tensor:
            nonlocal state
            logits, state = self._model.forward(token, state)
            return logits

        return step

    def _graph_step(self) -> Step:
        """The faster way that the package's README gives, with the copies of the state inside the CUDA graph."""
        model, graph = self._model, torch.cuda.CUDAGraph()
        table, state = model.z["emb.weight"], model.generate_zero_state()
        x = table[0].clone()
        for _ in range(_WARM_UPS):
            model.forward_one_alt(x, state)
        with torch.cuda.graph(graph):
            logits, after = model.forward_one_alt(x, state)
            for first in range(3):  # One dtype at a time, which keeps to the fused copy.
                torch._foreach_copy_(state[first::3], after[first::3])

        self._state = state  # The graph reads and writes it, but does not keep it alive.

        def step(token: int) -> torch.Tensor:
            x.copy_(table[token])
            graph.replay()
            return logits

        return step


model_of = functools.lru_cache(1)(Model)


def time_mix(tables: dict[str, np.ndarray], rows: np.ndarray) -> Call:
    """Its CUDA kernel, which takes one sequence at a time, on those rows of the tables."""
    _package("cuda")
    (sequences, tokens), heads, picks = rows.shape, tables["r"].shape[1], torch.from_numpy(rows).cuda()
    inputs = [as_tensor(tables[name]).cuda()[picks] for name in "rwkvab"]
    y, state = torch.empty_like(inputs[0]), torch.zeros(sequences, heads, HEAD_SIZE, HEAD_SIZE, device="cuda")
    kernel = getattr(torch.ops.wkv7s, f"forward_{_STRATEGIES[tables['r'].dtype.name]}")

    def run() -> torch.Tensor:
        for each in zip(state, *inputs, y):
            kernel(1, tokens, heads * HEAD_SIZE, heads, *each)
        return y

    return run
