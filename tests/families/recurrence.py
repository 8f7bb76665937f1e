"""Token shifts and time mixes. Each new dtype and head size costs every target a compilation."""

import zlib
from itertools import product

import numpy as np

import nkern as nk
from nkern import reference
from nkern.core import strides
from nkern.ir.schema import OPS
from nkern.ops import recurrence
from tests.support.checking import BF16, F16, F32, F64, A, Case, assert_close, spelled
from tests.support.layouts import (
    VIEWS,
    bits,
    column_major,
    flipped,
    packed,
    pitched,
    ragged,
    same_rows,
    shifted,
    stepped,
)

_GRID = 2.0**-12  # Version 4 adds decays to keys. On this grid float32 does so exactly, however large the keys.
_MIXES = 3


class Scan(Case):
    """`op` on seeded inputs, from a seeded state with slots to spare.

    `batch` is a tuple (B, T), or a list of lengths. `channels` is C, or (H, N). `state` is the state's layout, and
    `memory` the tokens over which it decays by e. `slots` are drawn unless they are given.
    """

    library, updated = recurrence, ("state",)

    def __init__(self, op, batch, channels, dtype=F32, layout=packed, /, **given):
        self.forward = op.removesuffix("_bwd")
        self.channels = channels if isinstance(channels, tuple) else (channels,)
        extent = "+".join(map(str, batch)) if len(batch) < 10 else f"{len(batch)}seqs"
        extent = "x".join(map(str, batch)) if isinstance(batch, tuple) else f"[{extent}]"
        words = [op, extent, "x".join(map(str, self.channels)), dtype, layout.__name__]
        self.name = "-".join(words + [f"{name}={spelled(value)}" for name, value in given.items()])
        name, self.memory, slots = self.name, given.pop("memory", 0), given.pop("slots", None)
        if isinstance(batch, tuple):
            self.lengths, self.slots, self.rows = [batch[1]] * batch[0], list(range(batch[0])), batch
        else:
            self.lengths, self.rows = batch, (sum(batch),)
            self.slots = slots or self._random("slots").permutation(len(batch) + 2)[:-2].tolist()
        self._slot_count = max(slots) + 2 if slots else len(self.slots) + 2
        state = A(F64 if dtype == F64 else F32, layout=given.pop("state", packed))
        super().__init__(op, (*self.rows, *self.channels), dtype, layout, **given, state=state)
        self.name, self.returns_state = name, given.get("return_state", False)
        if self.returns_state:
            self.updated, self.constants = (), ("state",) * (op == "time_mix_v4")
        else:
            self.constants = tuple(self.arrays)

    @property
    def schema(self):
        return OPS[f"{self.op}_return_state" if self.returns_state else self.op]

    @property
    def options(self):
        return super().options | {"seqs": self.sequences()}

    def sequences(self):
        return nk.Sequences(self.lengths, self.slots) if len(self.rows) == 1 else None

    def twin(self):
        """A loop in torch is slow, so only a few cases have one."""
        from tests.support import torch_scans

        return getattr(torch_scans, self.forward) if self.returns_state or self in GRADIENTS_OF_EVERY_OP else None

    def expected(self, inputs):
        if self.op != "token_shifts":
            return super().expected(inputs)
        given = inputs | self.options
        pairs = [reference.token_shift(mix=mix, **given, update=True) for mix in given.pop("mixes")]
        return np.stack([y for y, _ in pairs]), pairs[0][1]

    def assert_results(self, results, expected, inputs):
        self.assert_result(results[0], expected[0])
        self.assert_state(results[1], expected[1], inputs["state"])

    def result_dtypes(self, inputs):
        return [self.dtype, inputs["state"].dtype]

    def assert_result(self, got, want, subject="the result"):
        """A float32 factor near 1 may be a step off, and an old token has met it once for each token since."""
        finite = np.abs(want[np.isfinite(want)])
        assert finite.any() or self.may_be_zero or not finite.size, "the case is too weak: zeros would pass"
        signal = np.nan_to_num(np.abs(want)) + np.sqrt(np.square(finite).sum() / max(finite.size, 1))
        drift = self.memory * float(np.finfo(F64 if self.dtype == F64 else F32).eps)
        assert_close(got, want, subject, slack=drift * signal)

    def assert_state(self, got, want, before):
        written = np.zeros(len(before), bool)
        written[self.slots] = np.array(self.lengths) > 0
        assert np.array_equal(bits(got[~written]), bits(before[~written])), "a slot without tokens was written"
        if not self.op.startswith("time_mix"):
            assert np.array_equal(got, want, equal_nan=True), "the state is not each sequence's last x"
        elif self.forward == "time_mix_v4":
            # Where a key was NaN, so are the sums, and their scale means nothing.
            scales = np.where(np.isnan(want[:, 1]), want[:, 2], got[:, 2]).astype(got.dtype)
            for name, row, wanted in zip(("num", "den", "p"), (got[:, 0], got[:, 1], scales), want.swapaxes(0, 1)):
                self.assert_result(row[written], wanted[written], name)
        else:
            self.assert_result(got[written], want[written], "the state")

    def _random(self, purpose):
        return np.random.default_rng(zlib.crc32(f"{self.name} {purpose}".encode()))

    def _defaults(self):
        return dict.fromkeys(self.parameters[: self.parameters.index("state")], A())

    def _values(self, name, spec, rng):
        return (self._state() if name == "state" else self._tokens(name, spec)).astype(spec.dtype or self.dtype)

    def _state(self):
        entry = (3, *self.channels) if self.forward == "time_mix_v4" else self.channels + self.channels[1:]
        state = self._random("state").normal(size=(self._slot_count, *entry))
        if self.forward == "time_mix_v4":
            state[:, 1], state[:, 2] = 1 + np.abs(state[:, 1]), _on_grid(state[:, 2])
            state[:, :, 1::2] = [[0], [0], [-1e30]]
        return state

    def _tokens(self, name, spec):
        constant = name in ("first", "mix") or (name == "log_decay" and self.forward in ("time_mix_v4", "time_mix_v5"))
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
        return _on_grid(values) if self.forward == "time_mix_v4" and name in ("k", "first", "log_decay") else values


class ScanBwd(Scan):
    """The gradients of a Scan, with one for the new state unless `grad_state` is None."""

    updated = ()

    def assert_results(self, results, expected, inputs):
        assert expected[0].any() or self.may_be_zero or not self.size, "the case is too weak: zeros would pass"
        for name, got, want in zip(self._primals(), results, expected, strict=True):
            assert (got is None) == (want is None)
            if want is not None and want.any():
                self.assert_result(got, want, f"d_{name}")
            elif want is not None:  # As is version 4's of its decay, with one token.
                assert not got.any()

    def result_dtypes(self, inputs):
        return [inputs[name].dtype for name in self._primals()]

    def primal(self, inputs):
        return super().primal(inputs)[0] | {"return_state": True}, inputs

    def _primals(self):
        return self.parameters[1 : self.parameters.index("state") + 1]

    def _defaults(self):
        has_gradient = "grad_state" in self.parameters
        return super()._defaults() | ({"grad_state": A(F64 if self.dtype == F64 else F32)} if has_gradient else {})

    def _values(self, name, spec, rng):
        if name == "grad_state":
            return self._random(name).normal(size=self._state().shape).astype(spec.dtype or self.dtype)
        return super()._values(name, spec, rng)


def _on_grid(values):
    return np.round(values / _GRID) * _GRID


V4, V5, V6, V7 = (f"time_mix_v{version}" for version in (4, 5, 6, 7))
LENGTHS = [3, 0, 37, 1, 0, 18, 0]
WIDTH, HEADS = 300, (3, 64)
CHANNELS = {
    "token_shift": WIDTH,
    "token_shifts": WIDTH,
    "channel_mix": WIDTH,
    V4: WIDTH,
    V5: HEADS,
    V6: HEADS,
    V7: HEADS,
}
DIFFERENTIABLE = "token_shift", V4, V5, V6, V7


def usual(op, batch=LENGTHS, *arguments, channels=None, **given):
    options = {"update": True} if op == "token_shift" else {}
    return Scan(op, batch, channels or CHANNELS[op], *arguments, **options | given)


def bwd(op, batch=LENGTHS, *arguments, channels=None, **given):
    return ScanBwd(f"{op}_bwd", batch, channels or CHANNELS[op], *arguments, **given)


def narrow(op, batch, kind=usual, **given):
    return kind(op, batch, channels=3 if CHANNELS[op] == WIDTH else (2, 3), **given)


def one_layer(shape):
    """A state among those of a model's other layers, with a gap between its slots."""
    slot, layer, *entry = strides.packed((shape[0], 3, *shape[1:]), 1)
    return layer, (slot, *entry)


def gapped(shape):
    """At an odd offset, with a gap after each packed token or each dense sequence."""
    return 1, strides.packed((shape[0], shape[1] + 1, *shape[2:]), 1)


GRADIENTS_OF_EVERY_OP = [bwd(op) for op in DIFFERENTIABLE]
EVERY_OP = [usual(op) for op in CHANNELS] + GRADIENTS_OF_EVERY_OP

OPTIONS = [usual(op, return_state=True) for op in DIFFERENTIABLE]

BATCHES = [usual(op, batch) for op in CHANNELS for batch in ((3, 19), (5, 1), [1, 1, 0, 1])]

MIXES = [
    usual("token_shift", update=False),
    usual("token_shift", (2, 5), update=False),
    usual("token_shift", mix=A(shape=(sum(LENGTHS), WIDTH))),
    usual("token_shift", (2, 5), mix=A(shape=(2, 5, WIDTH))),
    usual("token_shifts", mixes=A(shape=(5, sum(LENGTHS), WIDTH))),
    usual("token_shifts", (2, 5), mixes=A(shape=(1, 2, 5, WIDTH))),
]

DTYPES = [
    usual("token_shift", LENGTHS, F16, mix=A(F32)),
    usual("channel_mix", LENGTHS, BF16, x=A(F16)),
    usual(V4, LENGTHS, F16, log_decay=A(F32), first=A(BF16), out=A(F32)),
    usual(V6, LENGTHS, BF16, log_decay=A(F16), first=A(F32)),
    usual(V7, LENGTHS, BF16, log_decay=A(F32)),
    *(usual(op, LENGTHS, F64) for op in (V4, V7)),
]

SIZES = [
    *(Scan(V6, LENGTHS, (2, size)) for size in (1, 32, 100)),
    *(Scan(V7, LENGTHS, (2, size)) for size in (16, 48, 100, 128)),
    *(narrow(op, LENGTHS) for op in CHANNELS),
    *(usual(op, channels=1) for op in ("token_shift", V4)),
    usual(V7, [200, 1, 90], channels=(5, 64)),
    usual("token_shifts", [200, 1, 90]),
]

EMPTY = [
    *(usual(op, batch) for op in ("token_shift", "channel_mix", V4, V7) for batch in ([], [0, 0], (0, 3), (2, 0))),
    Scan("token_shift", LENGTHS, 0),
    Scan(V6, LENGTHS, (0, 64)),
]

MAGNITUDES = [
    usual(V4, k=A(std=300)),
    usual(V4, k=A(mean=1000, std=2)),
    usual(V4, k=A(mean=-1000, std=2), first=A(std=30)),
    usual(V4, [3000, 2], channels=20, memory=2000, k=A(mean=200)),
    *(usual(op, [3000, 2], channels=(1, 64), memory=2000) for op in (V5, V7)),
    usual(V6, [70, 2], memory=0.01),
    usual(V7, [70, 2], memory=0.01),
]

LAYOUTS = [
    *(usual(op, state=layout) for op in ("token_shift", V4, V6, V7) for layout in (one_layer, ragged, column_major)),
    *(usual(op, LENGTHS, F32, layout) for op in ("token_shift", V4, V7) for layout in (pitched, gapped, stepped)),
    *(usual(op, (3, 19), F32, gapped, state=one_layer) for op in ("token_shift", "channel_mix", V6)),
    usual("token_shift", state=same_rows, update=False),
    usual("channel_mix", state=stepped),
    usual(V7, state=flipped, v=A(layout=same_rows)),
    usual(V5, LENGTHS, F32, shifted, state=shifted),
]

IN_PLACE = [
    usual("token_shift", out="x"),
    usual("token_shift", (3, 19), out="x"),
    *(usual("channel_mix", out=name) for name in ("r", "x")),
    usual(V4, out="k"),
    usual(V6, out="r"),
    *(usual(V7, out=name) for name in ("v", "a")),
]

# More than a grid's second axis holds, and more turns than Mesa lets a shader's loops take.
_MANY = [0, 0, 0, 0, 1] * 14_000
COUNTS = [*(narrow(op, [70_000, 2]) for op in ("token_shift", V4, V7)), narrow("token_shift", _MANY)]

# These lie about the lengths of every target's chunks.
CHUNKED = [129, 0, 128, 7, 300, 33]
# Those that need no kernel beyond the first cases'. Each more takes seconds to compile.
GRADIENTS = [
    *(bwd(op, CHUNKED) for op in (V4, V5, V7)),
    bwd(V7, [70, 2], memory=0.1),
    bwd("token_shift", mix=A(shape=(sum(LENGTHS), WIDTH)), grad_state=None),
    *(bwd(op, batch) for op in ("token_shift", V5) for batch in ([0, 0], (2, 0))),
    bwd(V7, out=("grad", "r", "v", "log_decay", "b", "a", "grad_state")),
    usual(V7, return_state=True, out=("v", "state")),
]
MORE_GRADIENTS = [
    bwd(V7, (2, 133), channels=(2, 3), grad_state=None),
    *(bwd(op, batch) for op in DIFFERENTIABLE for batch in ((2, 133), (5, 1))),
    bwd("token_shift", LENGTHS, F16, mix=A(F32)),
    bwd(V4, LENGTHS, F16, log_decay=A(F32), first=A(BF16)),
    bwd(V6, CHUNKED, BF16, log_decay=A(F32), grad=A(F32)),
    bwd(V7, CHUNKED, BF16, log_decay=A(F32)),
    bwd(V7, CHUNKED, F16, out=(A(F32), A(BF16))),
    *(bwd(op, CHUNKED, F64) for op in ("token_shift", V4, V7)),
    bwd(V7, [140], F64, channels=(1, 128)),
    *(bwd(V6, CHUNKED, channels=(2, size)) for size in (1, 100)),
    *(bwd(V7, CHUNKED, channels=(2, size)) for size in (16, 33, 128)),
    *(bwd(op, channels=1) for op in ("token_shift", V4)),
    *(bwd(op, batch) for op in (V4, V7) for batch in ([], (0, 3))),
    bwd("token_shift", channels=(0,)),
    *(bwd(op, (3, 19), F32, gapped, state=one_layer, grad_state=A(F32, layout=ragged)) for op in ("token_shift", V7)),
    bwd(V4, (3, 19), F32, stepped, state=column_major),
    bwd(V7, state=same_rows, grad=A(layout=same_rows), out=(*[A()] * 6, A(layout=column_major))),
    usual(V7, state=same_rows, return_state=True, out=(A(), A(layout=column_major))),
    bwd(V4, k=A(mean=1000, std=2)),
    bwd(V4, [3000, 2], channels=20, memory=2000, k=A(mean=200)),
    *(bwd(op, [3000, 2], channels=(1, 64), memory=2000) for op in (V5, V7)),
    *(narrow(op, batch, kind=bwd) for op in ("token_shift", V4, V7) for batch in ([70_000, 2], _MANY)),
    *(bwd(op, (count, 140), BF16, channels=(32, 64)) for op in (V6, V7) for count in (1, 9)),
]

TINY = [
    narrow("token_shift", [2, 0, 1]),
    narrow("token_shifts", (2, 2)),
    narrow("channel_mix", [2, 0, 1]),
    narrow(V4, [2, 0, 1]),
    Scan(V6, (1, 3), (1, 3)),
    Scan(V7, [0, 3], (1, 3), state=one_layer),
    narrow("token_shift", [2, 0, 1], bwd),
    narrow(V4, [9, 0, 1], bwd),
    bwd(V7, [10], channels=(1, 3)),
]

CASES = BATCHES + MIXES + DTYPES + SIZES + EMPTY + MAGNITUDES + LAYOUTS + IN_PLACE + COUNTS + GRADIENTS

LARGE = [
    *MORE_GRADIENTS,
    *(narrow(op, _MANY) for op in (V4, V6, V7)),
    narrow(V6, [70_000, 2]),
    *(usual(op, LENGTHS, F64) for op in CHANNELS),
    *(Scan(op, LENGTHS, (3, size)) for op in (V6, V7) for size in (1, 3, 16, 32, 48, 100, 128)),
    *(usual(op, batch, dtype) for op in CHANNELS for batch in (LENGTHS, (5, 1)) for dtype in (F16, BF16)),
    *(usual(op, (2, 300), BF16, channels=(32, 64), log_decay=A(F32)) for op in (V6, V7)),
    *(usual(op, [1] * 64, BF16, channels=(32, 64), state=one_layer) for op in (V6, V7)),
    *(usual(op, [500, 1, 130], F16, channels=4096) for op in ("token_shift", "token_shifts", "channel_mix", V4)),
    *(narrow(op, (70_000, 1)) for op in ("token_shift", "channel_mix", V4, V6, V7)),
    *(usual(op, (9, 70), BF16, channels=(32, 48)) for op in (V6, V7)),
    *(usual(op, [150, 0, 77], channels=(2, size)) for op in (V6, V7) for size in (33, 100)),
    usual(V6, [3000, 2], channels=(1, 64), memory=2000),
    usual(V7, (1, 5000), BF16, channels=(1, 64), memory=4000, log_decay=A(F32), out=A(F32)),
]


def cross_product():
    for op, dtype in product((V6, V7), (F32, F16, BF16, F64)):
        yield from (Scan(op, LENGTHS, (3, size), dtype) for size in (1, 3, 16, 32, 48, 64, 100, 128))
    for op, layout in product(CHANNELS, VIEWS):
        yield usual(op, LENGTHS, BF16, layout, state=layout)
        yield usual(op, (3, 19), F32, layout, state=layout)
