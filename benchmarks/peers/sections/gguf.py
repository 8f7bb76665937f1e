"""Models from GGUF files. The peer is llama.cpp, on the same files and as many threads."""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np

import nkern as nk
from benchmarks.peers.libraries import Peer, llama_cpp
from benchmarks.peers.options import positive
from benchmarks.peers.report import Results, Table, ratio, speed_up
from nkern import models
from nkern.bench.problem import require_close

PEERS = (Peer("llama.cpp", "gguf", ("cpu",), llama_cpp.PROGRAM),)

_CHECKED_TOKENS = 24
_TOLERANCE = 0.02  # Products of few rows and of many may round their inputs differently.


class Case(NamedTuple):
    device: str
    path: str
    work: str
    tokens: int
    rounds: int


def add_options(add: Callable[..., object]) -> None:
    add("files", nargs="+", metavar="FILE")
    add("--steps", type=positive, default=64, help="tokens to decode (default: %(default)s)")
    add("--prompt", type=positive, default=512, help="tokens (default: %(default)s)")
    add("--rounds", type=positive, default=3, help="turns that each library takes (default: %(default)s)")


def cases(options: argparse.Namespace) -> Iterator[Case]:
    for path, work in itertools.product(options.files, [("decode", options.steps), ("prompt", options.prompt)]):
        yield Case(options.device, path, *work, options.rounds)


def measure(case: Case, peers: list[str]) -> dict[str, Any]:
    model = _loaded(case.path, case.device)
    tokens, state = np.random.default_rng(0).integers(model.vocab_size, size=case.tokens).tolist(), model.new_state()

    def ours() -> float:
        state.reset()
        start = time.perf_counter()
        if case.work == "prompt":
            nk.to_numpy(model.forward([tokens], state))
        else:
            model.generate([tokens[:1]], case.tokens, state=state)
        return time.perf_counter() - start

    def theirs(flash_attention: bool) -> float:
        sizes = (case.tokens, 0) if case.work == "prompt" else (0, case.tokens)
        return llama_cpp.seconds(case.path, numba.config.NUMBA_NUM_THREADS, *sizes, flash_attention)

    ours()
    if not peers:
        return {"seconds": statistics.median(ours() for _ in range(case.rounds)), "peers": {}}
    best, flash_attention = min((theirs(flag), flag) for flag in (False, True))
    laps = [(best, ours()), *((theirs(flash_attention), ours()) for _ in range(case.rounds - 1))]
    other, own = map(statistics.median, zip(*laps))
    return {"seconds": own, "peers": {"llama.cpp": other}}


@functools.lru_cache(1)
def _loaded(path: str, device: str) -> models.Model:
    """Having checked its two ways through the layers against each other."""
    model = models.load(path, device=device)
    state, tokens = model.new_state(), list(range(_CHECKED_TOKENS))
    stepped = [nk.to_numpy(model.forward([[token]], state))[0] for token in tokens]
    require_close(np.array(stepped), nk.to_numpy(model.forward([tokens], all_logits=True)).astype(float), _TOLERANCE)
    return model


def report(results: Results) -> Iterator[Table]:
    cells = {}
    for case, figures in results.items():
        rates = {"nkern": figures["seconds"], **figures["peers"]}
        row = {f"{name}, tokens/s": f"{case.tokens / seconds:,.0f}" for name, seconds in rates.items()}
        cells[Path(case.path).stem, case.work, case.tokens] = row | {"speed-up": ratio(speed_up(figures))}
    note = (
        "Both start from an empty cache. llama.cpp has the better of its two kinds of attention, and its threads are "
        "pinned for decoding. It draws no tokens, and nkern's time includes drawing them."
    )
    yield Table("Tokens a second", ["file", "work", "tokens"], cells, note)
