"""RWKV-7 with seeded weights. The peer is the `rwkv` package, whose logits check ours where it runs."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import nkern as nk
from benchmarks.models import HEAD_SIZE, SIZES, TOLERANCES, model_of
from benchmarks.peers.libraries import Peer
from benchmarks.peers.model_cases import Case
from benchmarks.peers.options import DTYPES, positive
from benchmarks.peers.report import Results, Table, tokens_table
from benchmarks.peers.timers import copy_rate
from benchmarks.recurrences import TABLE_ROWS, tables_of
from nkern import reference
from nkern.bench.problem import require_close
from nkern.bench.timer import Timer

PEERS = (Peer("rwkv", "rwkv"),)

_WORK = "decode", "sample", "batch", "prompt", "int8", "nf4", "time_mix"
_DEFAULTS = {
    "cuda": ("7B", "float16", ["decode", "batch", "prompt", "int8", "time_mix"]),
    "webgpu": ("3B", "float16", ["decode"]),
    "cpu": ("0.4B", "bfloat16", ["decode", "int8"]),
}
_STEPS = 32
_CHECKED_TOKENS = 8


def add_options(add: Callable[..., object]) -> None:
    add("--work", nargs="+", choices=_WORK, help="sample, batch, int8 and nf4 are kinds of decoding")
    add("--size", choices=SIZES, help="default: 7B on CUDA, 3B on WebGPU, 0.4B on the CPU")
    add("--dtype", choices=DTYPES, help="default: bfloat16 on the CPU, and otherwise float16")
    add("--batch", type=positive, default=64, help="sequences (default: %(default)s)")
    add("--prompt", type=positive, default=4096, help="tokens, for time_mix too (default: %(default)s)")


def cases(options: argparse.Namespace) -> Iterator[Case]:
    size, dtype, usual = _DEFAULTS[options.device]
    one = Case(options.device, "decode", options.size or size, options.dtype or dtype, None, 1, 1)
    changes = {
        "batch": {"sequences": options.batch},
        "prompt": {"work": "prompt", "tokens": options.prompt},
        "time_mix": {"work": "time_mix", "sequences": 8, "tokens": options.prompt},
        "sample": {"work": "sample"},
    } | {form: {"quantize": form} for form in ("int8", "nf4")}
    return (one._replace(**changes.get(work, {})) for work in options.work or usual)


def measure(case: Case, peers: list[str]) -> dict[str, Any]:
    if case.work == "time_mix":
        return _time_mix(case, peers)
    size, seconds = SIZES[case.size], {}
    model = model_of(size, case.device, case.dtype, case.quantize)
    if case.work == "prompt":
        logits, figures = model.prompt_logits(case.tokens), {"seconds": model.prompt_seconds(case.tokens)}
    else:
        logits = model.decoded_logits(case.sequences)
        figures = {"seconds": model.step_seconds(case.sequences, _STEPS, float(case.work == "sample"))}
    if is_plain := (case.work, case.quantize, case.sequences) == ("decode", None, 1):
        figures["limit"] = size.weights_read() * np.dtype(case.dtype).itemsize / copy_rate(case.device)
    for dtype in (DTYPES if is_plain and case.device == "cpu" else [case.dtype]) if peers else ():
        expected, theirs = _peer(case, dtype)
        tolerance = max(TOLERANCES[form] for form in (dtype, case.dtype, case.quantize or dtype))
        require_close(logits, np.broadcast_to(expected, logits.shape).astype(float), tolerance)
        if is_plain or case.work == "prompt":
            seconds["rwkv"] = min(theirs, seconds.get("rwkv", theirs))
    return figures | {"peers": seconds}


def _peer(case: Case, dtype: str) -> tuple[np.ndarray, float]:
    """The logits of one sequence with dense weights, and their time."""
    from benchmarks.peers.libraries import rwkv

    model = rwkv.model_of(SIZES[case.size], case.device, dtype)
    if case.work != "prompt":
        return model.decode(_STEPS)
    logits, call = model.prompt(case.tokens)
    return logits, Timer(case.device).compare({"rwkv": call})["rwkv"]


def _time_mix(case: Case, peers: list[str]) -> dict[str, Any]:
    random, heads = np.random.default_rng(1), SIZES[case.size].width // HEAD_SIZE
    tables = {name: table.astype(case.dtype) for name, table in tables_of(heads).items()}
    ours = list((tables | {"w": -np.exp(tables["w"].astype(np.float32))}).values())
    timer, rows = Timer(case.device), random.integers(TABLE_ROWS, size=(case.sequences, case.tokens))
    inputs = [timer.gather(table.reshape(len(table), -1), rows).reshape(*rows.shape, heads, -1) for table in ours]
    state = np.zeros((case.sequences, heads, HEAD_SIZE, HEAD_SIZE), np.float32)
    expected, _ = reference.time_mix_v7(*(table[rows[:, :_CHECKED_TOKENS]] for table in ours), state)
    calls = {"nkern": functools.partial(nk.time_mix_v7, *inputs, timer.put(state))}
    if peers and case.device == "cuda":
        from benchmarks.peers.libraries import rwkv

        calls["rwkv"] = rwkv.time_mix(tables, rows)
    for call in calls.values():
        require_close(timer.fetch(call()[:, :_CHECKED_TOKENS]), expected, TOLERANCES[case.dtype])
    seconds = timer.compare(calls)
    return {"seconds": seconds.pop("nkern"), "peers": seconds}


def report(results: Results) -> Iterator[Table]:
    note = (
        "The limit is the weights' bytes at a copy's bandwidth. The speed-up is over the `rwkv` package: on CUDA with "
        "a graph and its own kernel, which takes one sequence at a time, and on the CPU in its fastest dtype."
    )
    yield tokens_table(results, note)
