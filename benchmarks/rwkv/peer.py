"""The `rwkv` package's measurements. It reads its settings on import, so a process serves one device."""

import contextlib
import functools
import io
import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.rwkv.inputs import CHECKED_TOKENS, HEAD_SIZE, Case, Checkpoint, Outcome, scan_inputs
from benchmarks.rwkv.ours import median_seconds

_STRATEGIES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_WARM_UPS = 4  # TorchScript watches a few calls before it fuses anything.

_loaded: dict[Any, Any] = {}


def prepare(case: Case) -> str:
    """Import the package, which on CUDA builds its kernel."""
    import torch

    return f"rwkv package on torch {torch.__version__}, RWKV_CUDA_ON={_package(case.device).os.environ['RWKV_CUDA_ON']}"


@functools.cache
def _package(device: str) -> Any:
    import torch
    from torch.utils import cpp_extension

    # With RWKV_JIT_ON=0 version 7 is still scripted, but the older ones are not, so their extension can go unbuilt.
    os.environ.update(RWKV_V7_ON="1", RWKV_JIT_ON="0", RWKV_CUDA_ON=str(int(device == "cuda")))
    if device == "cuda":
        os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
    load = cpp_extension.load

    def build(name: str, **options: Any) -> None:
        if name != "wkv_cuda":
            load(name=name, **options | {"verbose": False})

    with contextlib.redirect_stdout(io.StringIO()):
        try:
            with mock.patch.object(cpp_extension, "load", build):
                from rwkv import model
        except (RuntimeError, OSError) as error:  # It decodes as fast without its kernel.
            os.write(2, f"the rwkv package's kernel does not build: {str(error)[-1500:]}\n".encode())
            os.environ["RWKV_CUDA_ON"] = "0"
            from rwkv import model
    return model


def _model(case: Case) -> Any:
    import torch

    key = case.size, case.layers, case.vocabulary, case.dtype
    if key not in _loaded:
        _loaded.clear()
        tensors = {name: torch.from_dlpack(x) for name, x in Checkpoint(case.config, case.device, case.dtype).items()}
        package = _package(case.device)
        with mock.patch.object(torch, "load", lambda *_, **__: tensors), contextlib.redirect_stdout(io.StringIO()):
            _loaded[key] = package.RWKV("seeded", f"{case.device} {_STRATEGIES[case.dtype]}")
    return _loaded[key]


def _fetched(tensor: Any) -> np.ndarray:
    return tensor.float().cpu().numpy()


def _waiter(case: Case) -> Callable[[], None]:
    import torch

    return torch.cuda.synchronize if case.device == "cuda" else lambda: None


def _require_kernel(case: Case) -> None:
    _package(case.device)
    if case.device == "cuda" and os.environ["RWKV_CUDA_ON"] != "1":
        raise RuntimeError("the package's CUDA kernel is not built")


def logits(case: Case) -> np.ndarray:
    model, state = _model(case), None
    for token in case.prompt(CHECKED_TOKENS):
        found, state = model.forward(token, state)
    return _fetched(found)[None]


def decode(case: Case) -> Outcome:
    """Greedy, with each token fetched."""
    expected, model = logits(case), _model(case)
    state = model.generate_zero_state()

    def step(token: int) -> Any:
        nonlocal state
        found, state = model.forward(token, state)
        return found

    return Outcome(_step_seconds(step, case), expected, f"{case.dtype}, eager")


def decode_graph(case: Case) -> Outcome:
    """The faster way that the package's README gives, with the copies of the state inside the CUDA graph."""
    import torch

    model = _model(case)
    table, state, graph = model.z["emb.weight"], model.generate_zero_state(), torch.cuda.CUDAGraph()
    x = table[0].clone()
    for _ in range(_WARM_UPS):
        model.forward_one_alt(x, state)
    with torch.cuda.graph(graph):
        found, after = model.forward_one_alt(x, state)
        for first in range(3):  # One dtype at a time, which keeps to the fused copy.
            torch._foreach_copy_(state[first::3], after[first::3])

    def step(token: int) -> Any:
        x.copy_(table[token])
        graph.replay()
        return found

    for token in case.prompt(CHECKED_TOKENS):
        step(token)
    expected = _fetched(found)[None]
    return Outcome(_step_seconds(step, case), expected, f"{case.dtype}, CUDA graph")


def _step_seconds(step: Callable[[int], Any], case: Case) -> float:
    token, times = 0, []
    for _ in range(case.tokens + 2):
        token = int(step(token).argmax())
        times.append(time.perf_counter())
    return float(np.median(np.diff(times[1:])))


def prompt(case: Case) -> Outcome:
    _require_kernel(case)
    model, tokens = _model(case), case.prompt(case.tokens)
    for _ in range(_WARM_UPS if case.device == "cuda" else 1):
        found, _ = model.forward(tokens, None)
    return Outcome(
        median_seconds(lambda: model.forward(tokens, None), _waiter(case)), _fetched(found)[None], case.dtype
    )


def scan(case: Case) -> Outcome:
    """The kernel takes one sequence at a time."""
    import torch

    from benchmarks.peers.torch_rigs import as_tensor

    _require_kernel(case)
    tables, rows = scan_inputs(case)
    picks, heads = torch.from_numpy(rows).cuda(), case.config.heads
    inputs = [as_tensor(tables[name]).cuda()[picks] for name in "rwkvab"]
    y, state = torch.empty_like(inputs[0]), torch.zeros(case.sequences, heads, HEAD_SIZE, HEAD_SIZE, device="cuda")
    kernel = getattr(torch.ops.wkv7s, f"forward_{_STRATEGIES[case.dtype]}")

    def run() -> None:
        for each in zip(state, *inputs, y):
            kernel(1, case.tokens, heads * HEAD_SIZE, heads, *each)

    run()
    result = _fetched(y[:, -1])
    return Outcome(median_seconds(run, _waiter(case)), result, f"{case.sequences} calls, as it takes only B = 1")
