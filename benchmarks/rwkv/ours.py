"""nkern's measurements, through the calls that a user makes."""

import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import nkern as nk
from benchmarks.peers.measure import rig_for
from benchmarks.rwkv.inputs import CHECKED_TOKENS, HEAD_SIZE, Case, Checkpoint, Outcome, scan_inputs
from nkern import rwkv
from nkern.core import registry
from nkern.rwkv.config import Config
from nkern.rwkv.model import from_tensors

TOP_P = 0.9
_ROUNDS = 3
_COPY_WIDTH = 4096

_loaded: dict[Any, rwkv.Model] = {}


def model_of(case: Case) -> rwkv.Model:
    """The last one is kept."""
    key = case.device, case.size, case.layers, case.vocabulary, case.dtype, case.quantize
    if key not in _loaded:
        _loaded.clear()
        _loaded[key] = from_tensors(Checkpoint(case.config, case.device, case.dtype), case.device, *key[-2:])
    return _loaded[key]


def weight_bytes(config: Config, dtype: str) -> int:
    """What a token must read: all of the checkpoint but the embedding table."""
    sizes = [np.prod(shape) for name, shape in config.shapes().items() if name != "emb.weight"]
    return int(sum(sizes)) * np.dtype(dtype).itemsize


def median_seconds(call: Callable[[], Any], wait: Callable[[], None]) -> float:
    laps = []
    for _ in range(_ROUNDS):
        wait()
        start = time.perf_counter()
        call()
        wait()
        laps.append(time.perf_counter() - start)
    return statistics.median(laps)


def capability(case: Case) -> tuple[int, int]:
    loader = registry.resolve(case.device).loader
    return loader.capability, loader.multiprocessors


def bandwidth(case: Case) -> float:
    """Bytes a second that the fastest copy reads and writes."""
    rig, few = rig_for(case.device), np.random.default_rng(0).standard_normal((64, _COPY_WIDTH)).astype(np.float16)
    rows = rig.uncached_bytes // few[0].nbytes * (1 + (case.device == "cuda"))
    copies = rig.copies(rig.gather(few, np.arange(rows) % len(few)))
    return 2 * rows * few[0].nbytes / min(rig.race(dict(enumerate(copies))).values())


def logits(case: Case) -> np.ndarray:
    """Of each sequence, from the graph that decoding replays."""
    model = model_of(case)
    state = model.new_state(case.sequences)
    for token in case.prompt(CHECKED_TOKENS):
        found = model.forward([[token]] * case.sequences, state)
    return nk.to_numpy(found)


def decode(case: Case) -> Outcome:
    """The time of a step of `stream`, which draws each sequence's token and fetches it."""
    prompts = [[token] for token in case.prompt(case.sequences)]
    pairs = model_of(case).stream(prompts, case.tokens + 3, case.temperature, TOP_P, seed=0)
    times = [time.perf_counter() for sequence, _ in pairs if sequence == 0]
    return Outcome(float(np.median(np.diff(times[2:]))), logits(case))


def prompt(case: Case) -> Outcome:
    model, prompts = model_of(case), [case.prompt(case.tokens)]
    result = nk.to_numpy(model.forward(prompts))
    return Outcome(median_seconds(lambda: model.forward(prompts), nk.synchronize), result)


def scan(case: Case) -> Outcome:
    tables, rows = scan_inputs(case)
    tables["w"] = -np.exp(tables["w"].astype(np.float32))
    heads = case.config.heads
    inputs = [
        nk.take(nk.asarray(table.reshape(len(table), -1), device=case.device), rows).reshape(*rows.shape, heads, -1)
        for table in tables.values()
    ]
    state = nk.zeros((case.sequences, heads, HEAD_SIZE, HEAD_SIZE), device=case.device)
    y = nk.time_mix_v7(*inputs, state)
    result = np.stack([np.array(nk.to_numpy(y[sequence, -1])) for sequence in range(case.sequences)])
    call = functools.partial(nk.time_mix_v7, *inputs, state, out=y)
    return Outcome(median_seconds(lambda: [call() for _ in range(_ROUNDS)], nk.synchronize) / _ROUNDS, result)


def replay(case: Case) -> Outcome:
    """The whole time of each of `tokens` tiny ops that wait for one another, and how many times each ran."""
    x, y = (nk.zeros(64, device=case.device) for _ in range(2))
    with nk.capture(case.device) as graph:
        for _ in range(case.tokens // 2):
            nk.add(nk.add(x, 1, out=y), 1, out=x)
    graph.replay()
    seconds = median_seconds(graph.replay, nk.synchronize)
    return Outcome(seconds / case.tokens, nk.to_numpy(x) / (case.tokens * (_ROUNDS + 1)))


def memory(case: Case) -> tuple[int, int]:
    """How many bytes the host's and the device's memory grow over `tokens` sampled tokens."""
    warm = case.tokens // 20 + 2
    pairs = model_of(case).stream([[0]], warm + case.tokens, case.temperature, TOP_P, seed=0)
    sizes = []
    for count in (warm, case.tokens):
        if sum(1 for _ in itertools.islice(pairs, count)) != count:
            raise RuntimeError("the stream ended early")
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        sizes.append((resident, _device_bytes(case.device)))
    return sizes[1][0] - sizes[0][0], sizes[1][1] - sizes[0][1]


def profile(case: Case) -> str:
    """The device's time for the ops of one `forward`: by name, and in order through the last layer."""
    model, prompts = model_of(case), [case.prompt(case.tokens)] * case.sequences
    state = model.new_state(case.sequences)
    model.forward(prompts, state)
    with nk.profile() as recorded:
        model.forward(prompts, state)
    start = [index for index, event in enumerate(recorded.events) if event.name == "layer_norm"][-3]
    last = ", ".join(f"{event.name} {event.seconds * 1e6:.1f}" for event in recorded.events[start:])
    return f"{recorded.table()}\nus: {last}"


def _device_bytes(name: str) -> int:
    device: Any = registry.resolve(name)
    if name == "cuda":
        from cuda.bindings import driver

        _, free, total = device._context.attempt(driver.cuMemGetInfo)
        return total - free
    return device.runtime.pool.nbytes if name == "webgpu" else 0
