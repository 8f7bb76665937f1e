"""Time forward plus backward through autograd, and a Llama's training step, beside torch and Liger if it is there."""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import nkern as nk
import nkern.torch
from benchmarks.peers.measure import describe, rig_for
from benchmarks.peers.rivals import installed
from nkern.bench.problem import require_close
from nkern.bench.timer import Rig
from nkern.bench.workloads import Call

WIDTH, EPS = 4096, 1e-5
_CHECKED_ROWS = 8
_TOLERANCE = 0.02  # A few roundings to bfloat16, which the unfused peers need.

OPS: dict[str, tuple[str, Callable[..., Any]]] = {
    "rms_norm": ("x w", lambda x, w: F.rms_norm(x, w.shape, w, EPS)),
    "fused_add_rms_norm": ("x x w", lambda x, r, w: (F.rms_norm(total := x + r, w.shape, w, EPS), total)),
    "layer_norm": ("x w w", lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS)),
    "silu_mul": ("x x", lambda a, b: F.silu(a) * b),
    "softmax": ("x", lambda x: x.softmax(-1)),
}
"""Whether each argument is a matrix or a vector, and the op in torch."""

_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
MODELS = {
    "cuda": ((16, 2048, 8192, 32, 8), 128256, torch.bfloat16, (4, 2048)),  # Llama 3.2 1B.
    "cpu": ((30, 576, 1536, 9, 3), 49152, torch.float32, (2, 128)),  # SmolLM2 135M.
}
"""The sizes, the vocabulary, the dtype and the batch."""


def _forms(name: str, device: str) -> dict[str, Callable[..., Any]]:
    eager = OPS[name][1]
    forms = {"nkern": getattr(nk, name), "eager": eager, "compile": torch.compile(eager, dynamic=False)}
    if installed(device, ["liger"]):
        from liger_kernel.transformers import functional

        liger = getattr(functional, f"liger_{'swiglu' if name == 'silu_mul' else name}")
        forms["liger"] = partial(liger, eps=EPS) if "norm" in name else liger
    return forms


def _pass(function: Callable[..., Any], arrays: list[Tensor], grad: Tensor) -> Call:
    """Each entrant has tensors of its own, as Liger overwrites some."""
    leaves, grads = [x.clone().requires_grad_() for x in arrays], [grad.clone(), grad.clone()]

    def both() -> tuple[Tensor, ...]:
        y = function(*leaves)
        return torch.autograd.grad(y, leaves, grads if isinstance(y, tuple) else grads[0])

    return both


def race_op(rig: Rig, name: str, rows: int) -> dict[str, float]:
    kinds, eager = OPS[name]
    noise = partial(torch.randn, device=rig.device, dtype=torch.bfloat16)
    arrays, grad = [noise((rows, WIDTH) if kind == "x" else WIDTH) for kind in kinds.split()], noise(rows, WIDTH)
    expected = _pass(eager, [x.double() for x in arrays], grad.double())()
    calls = {entrant: _pass(function, arrays, grad) for entrant, function in _forms(name, rig.device).items()}
    for call in calls.values():
        for found, wanted in zip(call(), expected, strict=True):
            sample = slice(-_CHECKED_ROWS if found.ndim > 1 else 0, None)
            require_close(rig.fetch(found.detach()[sample]), rig.fetch(wanted[sample]), _TOLERANCE)
    return rig.race(calls)


def race_step(rig: Rig) -> tuple[dict[str, float], dict[str, int]]:
    """The seconds of a step with AdamW, and on CUDA the most bytes that it adds to the weights and their moments."""
    import transformers

    sizes, vocabulary, dtype, batch = MODELS[rig.device]
    config = transformers.LlamaConfig(**dict(zip(_SIZES, sizes)), vocab_size=vocabulary, tie_word_embeddings=True)
    with torch.device(rig.device):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        tokens = torch.randint(vocabulary, batch)
    models = {"nkern": copy.deepcopy(plain), "eager": plain}
    nkern.torch.patch(models["nkern"])
    if installed(rig.device, ["liger"]):
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        models["liger"] = copy.deepcopy(plain)
        apply_liger_kernel_to_llama(rope=False, fused_linear_cross_entropy=False, model=models["liger"])
    steps = {name: _step(model, tokens) for name, model in models.items()}
    losses = {name: rig.fetch(torch.stack([step(), step()])) for name, step in steps.items()}
    for found in losses.values():
        require_close(found, losses["eager"], _TOLERANCE)
    return rig.race(steps), {name: _peak_bytes(step) for name, step in steps.items() if rig.device == "cuda"}


def _step(model: torch.nn.Module, tokens: Tensor) -> Call:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> Tensor:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _peak_bytes(step: Call) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - before


def _ratios(seconds: dict[str, float]) -> str:
    peers = "".join(f"  {name} {each / seconds['nkern']:5.2f}" for name, each in seconds.items() if name != "nkern")
    return f"{seconds['nkern'] * 1e3:9.3f} ms{peers}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--device", required=True, choices=MODELS)
    parser.add_argument("--only", nargs="+", choices=("ops", "step"), default=("ops", "step"))
    parser.add_argument("--rows", nargs="+", type=int, help="default: 512, and on CUDA 16384 too")
    options = parser.parse_args()
    rig = rig_for(options.device)
    rig.rounds, rig.batch_seconds = 7, 0.01
    torch.manual_seed(0)
    print(f"{describe(options.device)}; nkern's time, and each peer's over it")
    for rows in options.rows or ([16384, 512] if options.device == "cuda" else [512]):
        for name in OPS if "ops" in options.only else ():
            print(f"{name:<18} {rows:>5}x{WIDTH} {_ratios(race_op(rig, name, rows))}", flush=True)
    if "step" in options.only:
        seconds, peaks = race_step(rig)
        print(f"{'training step':<29} {_ratios(seconds)}")
        for name, nbytes in peaks.items():
            print(f"{name}'s step takes {nbytes / 2**20:,.0f} MiB beyond the weights and their moments")


if __name__ == "__main__":
    main()
