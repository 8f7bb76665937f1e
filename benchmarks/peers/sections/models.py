"""Llama with seeded weights. The peer is transformers, whose logits check ours where it runs."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.models import LLAMAS, TOLERANCES, Model, model_of
from benchmarks.peers.libraries import Peer
from benchmarks.peers.model_cases import Case
from benchmarks.peers.options import DTYPES, positive
from benchmarks.peers.report import Results, Table, tokens_table
from benchmarks.peers.timers import copy_rate
from nkern.bench.problem import require_close
from nkern.bench.timer import Timer

PEERS = (Peer("transformers", "transformers"),)

_FORMATS = "q4_0", "q8_0", "int8", "nf4"
_DEFAULTS = {
    "cuda": ("8B", "bfloat16", ["decode", "batch", "prompt", "q4_0"]),
    "webgpu": ("3B", "float16", ["decode"]),
    "cpu": ("135M", "bfloat16", ["decode", "prompt", "q4_0"]),
}
_STEPS = 128


def add_options(add: Callable[..., object]) -> None:
    add("--work", nargs="+", choices=("decode", "batch", "prompt", *_FORMATS), help="all but prompt are decoding")
    add("--size", choices=LLAMAS, help="default: 8B on CUDA, 3B on WebGPU, 135M on the CPU")
    add("--dtype", choices=DTYPES, help="default: float16 on WebGPU, and otherwise bfloat16")
    add("--batch", type=positive, default=64, help="sequences (default: %(default)s)")
    add("--prompt", type=positive, default=4096, help="tokens (default: %(default)s)")


def cases(options: argparse.Namespace) -> Iterator[Case]:
    size, dtype, usual = _DEFAULTS[options.device]
    one = Case(options.device, "decode", options.size or size, options.dtype or dtype, None, 1, 1)
    changes = {"batch": {"sequences": options.batch}, "prompt": {"work": "prompt", "tokens": options.prompt}}
    changes |= {form: {"quantize": form} for form in _FORMATS}
    return (one._replace(**changes.get(work, {})) for work in options.work or usual)


def warm_up(case: Case, peers: list[str]) -> None:
    """Two layers take the same kernels as all."""
    model = Model(LLAMAS[case.size]._replace(layers=2), case.device, case.dtype, case.quantize)
    if case.work == "prompt":
        _prompt_calls(model, case, peers)
    else:
        model.step_seconds(case.sequences, 1)


def measure(case: Case, peers: list[str]) -> dict[str, Any]:
    size = LLAMAS[case.size]
    model = model_of(size, case.device, case.dtype, case.quantize)
    if case.work != "prompt":
        logits, one = model.decoded_logits(case.sequences), model.prompt_logits(len(size.prompt()))
        require_close(logits, np.broadcast_to(one, logits.shape).astype(float), TOLERANCES[case.dtype])
        figures = {"seconds": model.step_seconds(case.sequences, _STEPS), "peers": {}}
        if (case.quantize, case.sequences) == (None, 1):
            figures["limit"] = size.weights_read() * np.dtype(case.dtype).itemsize / copy_rate(case.device)
        return figures
    seconds = Timer(case.device).compare(_prompt_calls(model, case, peers))
    return {"seconds": seconds.pop("nkern"), "peers": seconds}


def _prompt_calls(model: Model, case: Case, peers: list[str]) -> dict[str, Callable[[], object]]:
    logits, calls = model.prompt_logits(case.tokens), {"nkern": model.prompt_call(case.tokens)}
    if peers:
        from benchmarks.peers.libraries import transformers

        expected, calls["transformers"] = transformers.prompt(model.size, case.device, case.dtype, case.tokens)
        require_close(logits, expected.astype(float), TOLERANCES[case.dtype])
    return calls


def report(results: Results) -> Iterator[Table]:
    note = (
        f"Decoding is the median of the first {_STEPS} steps of `stream`, which draws each token and fetches it. The "
        "limit is the weights' bytes at a copy's bandwidth. The speed-up is over transformers with its fused attention."
    )
    yield tokens_table(results, note)
