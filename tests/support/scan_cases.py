"""The cases of token shifts and time mixes. Each new dtype and head size costs every target a compilation."""

from itertools import product

from nkern.core import strides
from tests.support.checking import BF16, F16, F32, F64, A
from tests.support.layouts import column_major, flipped, pitched, ragged, same_rows, shifted, stepped, transposed
from tests.support.scan_checking import Scan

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


def usual(op, batch=LENGTHS, *arguments, channels=None, **given):
    options = {"update": True} if op == "token_shift" else {}
    return Scan(op, batch, channels or CHANNELS[op], *arguments, **options | given)


def narrow(op, batch, **given):
    return usual(op, batch, channels=3 if CHANNELS[op] == WIDTH else (2, 3), **given)


def one_layer(shape):
    """A state among those of a model's other layers, with a gap between its slots."""
    slot, layer, *entry = strides.packed((shape[0], 3, *shape[1:]), 1)
    return layer, (slot, *entry)


def gapped(shape):
    """At an odd offset, with a gap after each packed token or each dense sequence."""
    return 1, strides.packed((shape[0], shape[1] + 1, *shape[2:]), 1)


EVERY_OP = [usual(op, batch) for op in CHANNELS for batch in (LENGTHS, (3, 19), (5, 1), [1, 1, 0, 1])]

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

VIEWS = [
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
COUNTS = [narrow(op, batch) for op in ("token_shift", V4, V6, V7) for batch in ([0, 0, 0, 0, 1] * 14_000, [70_000, 2])]

TINY = [
    narrow("token_shift", [2, 0, 1]),
    narrow("token_shifts", (2, 2)),
    narrow("channel_mix", [2, 0, 1]),
    narrow(V4, [2, 0, 1]),
    Scan(V6, (1, 3), (1, 3)),
    Scan(V7, [0, 3], (1, 3), state=one_layer),
]

CASES = EVERY_OP + MIXES + DTYPES + SIZES + EMPTY + MAGNITUDES + VIEWS + IN_PLACE + COUNTS

LARGE = [
    *(usual(op, LENGTHS, F64) for op in CHANNELS),
    *(Scan(op, LENGTHS, (3, size)) for op in (V6, V7) for size in (1, 3, 16, 32, 48, 100, 128)),
    *(usual(op, batch, dtype) for op in CHANNELS for batch in (LENGTHS, (5, 1)) for dtype in (F16, BF16)),
    *(usual(op, (2, 300), BF16, channels=(32, 64), log_decay=A(F32)) for op in (V6, V7)),
    *(usual(op, [1] * 64, BF16, channels=(32, 64), state=one_layer) for op in (V6, V7)),
    *(usual(op, [500, 1, 130], F16, channels=4096) for op in ("token_shift", "token_shifts", "channel_mix", V4)),
    *(narrow(op, (70_000, 1)) for op in ("token_shift", "channel_mix", V4, V6, V7)),
    usual(V6, [3000, 2], channels=(1, 64), memory=2000),
    usual(V7, (1, 5000), BF16, channels=(1, 64), memory=4000, log_decay=A(F32), out=A(F32)),
]


def cross_product():
    for op, dtype in product((V6, V7), (F32, F16, BF16, F64)):
        yield from (Scan(op, LENGTHS, (3, size), dtype) for size in (1, 3, 16, 32, 48, 64, 100, 128))
    for op, layout in product(CHANNELS, (shifted, pitched, ragged, stepped, flipped, transposed)):
        yield usual(op, LENGTHS, BF16, layout, state=layout)
        yield usual(op, (3, 19), F32, layout, state=layout)


def scans_for(target, thorough=False):
    if target == "simulator":
        return TINY
    cases = CASES + (LARGE if thorough or target == "cuda" else []) + (list(cross_product()) if thorough else [])
    return list({case.name: case for case in cases if case.dtype != F64 or target != "webgpu"}.values())
