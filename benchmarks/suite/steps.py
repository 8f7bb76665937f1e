"""The steps of a recurrent model: token shifts, time mixes, their gradients, fused steps and sampling."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

import nkern as nk
from benchmarks import compat
from benchmarks.models import HEAD_SIZE
from nkern import reference
from nkern.bench.problem import as_tuple, require_close, tolerance_of
from nkern.bench.timer import Timer

from .base import DEVICES, DTYPES, Job, Weighed

_DISTINCT_ROWS = 7
_CHECKED_TOKENS = 8


class _Form(NamedTuple):
    inputs: tuple[str, ...]
    """Those with an entry for each token, in order. A name that comes twice is one array."""
    constants: tuple[str, ...] = ()
    has_heads: bool = False


_FORMS = {
    "time_mix_v7": _Form(("r", "k", "v", "log_decay", "a", "b"), has_heads=True),
    "time_mix_v6": _Form(("r", "k", "v", "log_decay"), ("first",), has_heads=True),
    "time_mix_v5": _Form(("r", "k", "v"), ("log_decay", "first"), has_heads=True),
    "time_mix_v4": _Form(("r", "k", "v"), ("log_decay", "first")),
    "token_shift": _Form(("r",), ("first",)),
    "channel_mix": _Form(("r", "v", "v")),
}
_STACKS: dict[str, tuple[list[tuple[int, ...]], int, dict[str, float]]] = {
    "negative_exp": ([()], 0, {}),
    "v7_activations": ([(4,)], 0, {}),
    "v7_inputs": ([(3,), (4,), ()], 5, {}),
    "v7_output": ([(), (), (4,), ()], 3, {"eps": 64e-5}),
}
"""For each fused step: how deep each input's stack is, that of its parameters, and its options."""


def _tables(width: int, dtype: str) -> dict[str, np.ndarray]:
    """A few rows of each input, with which a state stays bounded however often the op is repeated."""
    random, shape = np.random.default_rng(0), (_DISTINCT_ROWS, width)
    r, k, v, w, direction = random.standard_normal((5, *shape))
    direction /= HEAD_SIZE
    drawn = {"r": r, "k": k, "v": v, "log_decay": -np.exp(w), "a": -direction, "b": direction}
    return {name: table.astype(dtype) for name, table in (drawn | {"first": random.random(shape)}).items()}


def _new_state(op: str, slots: int, entry: tuple[int, ...]) -> np.ndarray:
    if op == "time_mix_v4":
        return np.tile(np.array([[0], [0], [-1e30]], np.float32), (slots, 1, *entry))
    return np.zeros((slots, *entry, HEAD_SIZE) if _FORMS[op].has_heads else (slots, *entry), np.float32)


def _arrays(timer: Timer, op: str, batch: tuple[int, int], width: int, dtype: str) -> tuple[list[Any], list[Any]]:
    """The op's arrays on the device, and on the host those of the last sequence's first tokens."""
    form = _FORMS[op]
    entry = (width // HEAD_SIZE, HEAD_SIZE) if form.has_heads else (width,)
    tables, picks = _tables(width, dtype), np.random.default_rng(0).integers(_DISTINCT_ROWS, size=batch)
    inputs = {name: timer.gather(tables[name], picks).reshape(*batch, *entry) for name in form.inputs}
    constants, state = [tables[name][0].reshape(entry) for name in form.constants], _new_state(op, batch[0], entry)
    opening = [tables[name][picks[-1:, :_CHECKED_TOKENS]].reshape(1, -1, *entry) for name in form.inputs]
    return [*map(inputs.get, form.inputs), *map(timer.put, [*constants, state])], [*opening, *constants, state[-1:]]


class Recurrence(Weighed):
    """A token for each of a batch of sequences, or one long prompt."""

    params = (DEVICES, DTYPES, ["batch", "prompt"], list(_FORMS))
    param_names = ("device", "dtype", "size", "op")

    def prepare(self, dtype: str, size: str, op: str) -> None:
        timer, (rows, width) = self.timer, self.timer.shape
        arrays, opening = _arrays(timer, op, (rows // 64, 1) if size == "batch" else (1, rows // 8), width, dtype)
        expected, _ = getattr(reference, op)(*opening)
        call = partial(getattr(nk, op), *arrays)
        y = call()
        require_close(timer.fetch(y[-1:, :_CHECKED_TOKENS]), expected, tolerance_of(dtype))
        self.job = Job(partial(call, out=y), call, dtype)


class RecurrenceGradient(Weighed):
    """Of a few sequences. Results are checked with a gradient that only the first tokens have."""

    params = (DEVICES, DTYPES, [f"{op}_bwd" for op in _FORMS if op != "channel_mix"])
    param_names = ("device", "dtype", "op")

    def prepare(self, dtype: str, op: str) -> None:
        timer, forward, (rows, width) = self.timer, op.removesuffix("_bwd"), self.timer.shape
        arrays, opening = _arrays(timer, forward, (2, rows // 16), width, dtype)
        grad = np.zeros(arrays[0].shape, dtype)
        grad[-1:, :_CHECKED_TOKENS] = opening[0]
        call, expected = (
            partial(getattr(nk, op), timer.put(grad), *arrays),
            getattr(reference, op)(opening[0], *opening),
        )
        results = call()
        for found, want in zip(results, expected[: len(_FORMS[forward].inputs)]):
            require_close(timer.fetch(found[-1:, :_CHECKED_TOKENS]), want, tolerance_of(dtype))
        self.job = Job(partial(call, out=results), call, dtype)


class TokenShifts(Weighed):
    """Of a prompt, by RWKV-7's six mixes at once."""

    params = (DEVICES, DTYPES, ["token_shifts"])
    param_names = ("device", "dtype", "op")

    def prepare(self, dtype: str, op: str) -> None:
        timer, (rows, width) = self.timer, self.timer.shape
        (x, _, state), (opening, _, before) = _arrays(timer, "token_shift", (1, rows // 8), width, dtype)
        mixes = _tables(width, dtype)["first"][:6]
        expected = np.stack([reference.token_shift(opening, mix, before)[0] for mix in mixes])
        call = partial(compat.token_shifts(), x, timer.put(mixes), state)
        require_close(timer.fetch(call()[:, :, :_CHECKED_TOKENS]), expected, tolerance_of(dtype))
        self.job = Job(call, call, dtype)


class ModelStep(Weighed):
    """The fused steps of RWKV-6 and RWKV-7, on a prompt."""

    params = (DEVICES, DTYPES, list(_STACKS))
    param_names = ("device", "dtype", "op")

    def prepare(self, dtype: str, op: str) -> None:
        timer, (rows, width), random = self.timer, self.timer.shape, np.random.default_rng(0)
        (step, exact), (stacks, parameters, options) = compat.model_step(op), _STACKS[op]
        heads, picks = (width // HEAD_SIZE, HEAD_SIZE), random.integers(_DISTINCT_ROWS, size=rows // 8)
        entry = heads if parameters else (width,)
        tables = [random.standard_normal((_DISTINCT_ROWS, *stack, *entry)).astype(dtype) for stack in stacks]
        constants = [random.random((parameters, *heads), np.float32)] if parameters else []
        inputs = [timer.gather(x.reshape(len(x), -1), picks).reshape(-1, *x.shape[1:]) for x in tables]
        call = partial(step, *inputs, *map(timer.put, constants), **options)
        for found, expected in zip(as_tuple(call()), as_tuple(exact(*tables, *constants, **options)), strict=True):
            require_close(timer.fetch(found[:_CHECKED_TOKENS]), expected[picks[:_CHECKED_TOKENS]], tolerance_of(dtype))
        self.job = Job(call, call, dtype)


class Sampling(Weighed):
    """From the likeliest nine tenths of RWKV's vocabulary."""

    params = (DEVICES, DTYPES, [1, 32], ["sample"])
    param_names = ("device", "dtype", "rows", "op")

    def prepare(self, dtype: str, rows: int, op: str) -> None:
        timer, random = self.timer, np.random.default_rng(0)
        logits = (4 * random.standard_normal((_DISTINCT_ROWS, 1024 if timer.is_slow else 65536))).astype(dtype)
        uniform, picks = random.random(_DISTINCT_ROWS, np.float32), np.arange(rows) % _DISTINCT_ROWS
        call = partial(nk.sample, timer.put(logits[picks]), timer.put(uniform[picks]), top_p=0.9)
        tokens = call()
        require_close(timer.fetch(tokens), reference.sample(logits, uniform, top_p=0.9)[picks], 0)
        self.job = Job(partial(call, out=tokens), call, dtype)
