"""Cases of the ops that walk along sequences, and the check of their results and their states."""

import inspect
import zlib

import numpy as np

import nkern as nk
from nkern import reference
from nkern.ops import recurrence
from tests.support.checking import F32, F64, A, assert_close, spelled
from tests.support.layouts import GUARD, Placed, bits, packed

_GRID = 2.0**-12  # Version 4 adds decays to keys. On this grid float32 does so exactly, however large the keys.
_MIXES = 3


class Scan:
    """`op` on seeded inputs, from a seeded state with slots to spare.

    `batch` is a tuple (B, T), or a list of lengths. `channels` is C, or (H, N). `state` is the state's layout, and
    `memory` the tokens over which it decays by e. A keyword is an `A` for an array that differs, or an option.
    `out` is an `A`, or the name of an input to work in place.
    """

    def __init__(self, op, batch, channels, dtype=F32, layout=packed, /, **given):
        self.op, self.dtype, self.layout = op, dtype, layout
        self.channels = channels if isinstance(channels, tuple) else (channels,)
        extent = "+".join(map(str, batch)) if len(batch) < 10 else f"{len(batch)}seqs"
        extent = "x".join(map(str, batch)) if isinstance(batch, tuple) else f"[{extent}]"
        words = [op, extent, "x".join(map(str, self.channels)), dtype, layout.__name__]
        self.name = "-".join(words + [f"{name}={spelled(value)}" for name, value in given.items()])
        self.state_layout, self.memory, self.out = (
            given.pop("state", packed),
            given.pop("memory", 0),
            given.pop("out", A()),
        )
        parameters = list(inspect.signature(getattr(recurrence, op)).parameters)
        self.arrays = {name: given.pop(name, A()) for name in parameters[: parameters.index("state")]}
        self.options = given
        if isinstance(batch, tuple):
            self.lengths, self.slots, self.rows = [batch[1]] * batch[0], list(range(batch[0])), batch
        else:
            self.lengths, self.rows = batch, (sum(batch),)
            self.slots = self._random("slots").permutation(len(batch) + 2)[:-2].tolist()
        self.shape = (*self.rows, *self.channels)

    def __repr__(self):
        return self.name

    def sequences(self):
        return nk.Sequences(self.lengths, self.slots) if len(self.rows) == 1 else None

    def inputs(self):
        return {name: self._values(name, spec).astype(spec.dtype or self.dtype) for name, spec in self.arrays.items()}

    def state(self):
        entry = {"time_mix_v4": (3, *self.channels)}.get(self.op, self.channels + self.channels[1:])
        state = self._random("state").normal(size=(len(self.slots) + 2, *entry))
        if self.op == "time_mix_v4":
            state[:, 1], state[:, 2] = 1 + np.abs(state[:, 1]), _on_grid(state[:, 2])
            state[:, :, 1::2] = [[0], [0], [-1e30]]
        return state.astype(F64 if self.dtype == F64 else F32)

    def run(self, arrays, state, seqs, **out):
        return getattr(recurrence, self.op)(**arrays, state=state, seqs=seqs, **self.options, **out)

    def expected(self, inputs, state, seqs):
        """The reference's result and new state."""
        with np.errstate(all="ignore"):
            if self.op != "token_shifts":
                return getattr(reference, self.op)(**inputs, state=state, seqs=seqs, **self.options)
            pairs = [reference.token_shift(inputs["x"], mix, state, seqs=seqs, update=True) for mix in inputs["mixes"]]
        return np.stack([y for y, _ in pairs]), pairs[0][1]

    def assert_result(self, got, want, subject="the result"):
        """A float32 factor near 1 may be a step off, and an old token has met it once for each token since."""
        finite = np.abs(want[np.isfinite(want)])
        assert finite.any() or not finite.size, "the case is too weak: zeros would pass"
        signal = np.nan_to_num(np.abs(want)) + np.sqrt(np.square(finite).sum() / max(finite.size, 1))
        drift = self.memory * float(np.finfo(F64 if self.dtype == F64 else F32).eps)
        assert_close(got, want, subject, slack=drift * signal)

    def assert_state(self, got, want, before):
        written = np.zeros(len(before), bool)
        written[self.slots] = np.array(self.lengths) > 0
        assert np.array_equal(bits(got[~written]), bits(before[~written])), "a slot without tokens was written"
        if not self.op.startswith("time_mix"):
            assert np.array_equal(got, want, equal_nan=True), "the state is not each sequence's last x"
        elif self.op == "time_mix_v4":
            # Where a key was NaN, so are the sums, and their scale means nothing.
            scales = np.where(np.isnan(want[:, 1]), want[:, 2], got[:, 2]).astype(got.dtype)
            for name, row, wanted in zip(("num", "den", "p"), (got[:, 0], got[:, 1], scales), want.swapaxes(0, 1)):
                self.assert_result(row[written], wanted[written], name)
        else:
            self.assert_result(got[written], want[written], "the state")

    def _random(self, purpose):
        return np.random.default_rng(zlib.crc32(f"{self.name} {purpose}".encode()))

    def _values(self, name, spec):
        constant = name in ("first", "mix") or (name == "log_decay" and self.op in ("time_mix_v4", "time_mix_v5"))
        usual = (_MIXES, *self.channels) if name == "mixes" else self.channels if constant else self.shape
        random, shape = self._random(name), spec.shape or usual
        if name in ("mix", "mixes"):
            values = random.random(shape)
        elif name == "log_decay":
            values = (
                -random.uniform(1, 3, shape) / self.memory if self.memory else -np.exp(random.uniform(-3, 2, shape))
            )
        elif name in ("a", "b"):
            # As in a model, the state forgets a share of what lies along one key: free values would make it explode.
            key = self._random("removed").normal(size=shape)
            key /= np.linalg.norm(key, axis=-1, keepdims=True)
            values = -key if name == "a" else key * random.random(shape) / max(self.memory / shape[-1], 1)
        else:
            values = random.normal(spec.mean or 0, spec.std or 1, shape)
        return _on_grid(values) if self.op == "time_mix_v4" and name in ("k", "first", "log_decay") else values


def _on_grid(values):
    return np.round(values / _GRID) * _GRID


def check_scan(case, device, inputs=None):
    """Run `case` with everything among guards, check it all, and return the result and the new state."""
    placed = {}
    for name, values in (inputs or case.inputs()).items():
        layout = case.arrays[name].layout or (case.layout if values.shape == case.shape else packed)
        placed[name] = Placed(values, device, layout, GUARD if name == case.out else np.nan)
    state, seqs = Placed(case.state(), device, case.state_layout), case.sequences()
    want, want_state = case.expected({name: each.values for name, each in placed.items()}, state.values, seqs)
    arrays = {name: each.array for name, each in placed.items()}
    if case.op == "token_shifts":
        out, got = None, nk.to_numpy(case.run(arrays, state.array, seqs))
        assert got.dtype == case.dtype
    else:
        out = placed[case.out] if isinstance(case.out, str) else _place_out(case, device)
        assert case.run(arrays, state.array, seqs, out=out.array) is out.array
        got = out.read()
    case.assert_result(got, want)
    case.assert_state(new_state := state.read(), want_state, state.values)
    for name, each in placed.items():
        assert each is out or each.is_untouched(), f"{name} was written"
    return got, new_state


def _place_out(case, device):
    return Placed(np.full(case.shape, GUARD, case.out.dtype or case.dtype), device, case.out.layout or case.layout)
