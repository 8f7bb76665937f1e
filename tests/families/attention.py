"""Attention, its gradients and the paged cache. A GPU compiles for each dtype and head size, and a mask's kind."""

import zlib
from functools import partial
from itertools import product

import ml_dtypes
import numpy as np

import nkern as nk
from nkern import reference
from nkern.core import strides
from nkern.reference.attention import by_sequence
from tests.support.checking import BF16, F16, F32, F64, A, Case, assert_close, spelled
from tests.support.layouts import GUARD, bits, flipped, packed, pitched, ragged, same_rows, shifted, stepped

_SHARE = 0.1  # Of an element's terms, which counts as signal however they cancel.


def by_head(shape):
    """torch's (B, H, T, D)."""
    *batch, head, token, step = strides.packed((*shape[:-3], shape[-2], shape[-3], shape[-1]), 1)
    return 0, (*batch, token, head, step)


def fused(shape):
    """The middle third of a projection."""
    *outer, third, head, step = strides.packed((*shape[:-2], 3, *shape[-2:]), 1)
    return third, (*outer, head, step)


class _Heads(Case):
    """`heads` is (H, Hkv, D) or (H, Hkv, D, Dv). `layout` is that of every array of heads."""

    spreads_nan = False

    def __init__(self, op, extent, rows, heads, dtype, layout, given):
        self.heads, self.kv_heads, self.head_size, self.value_size = (*heads, heads[2])[:4]
        self._name = f"{extent}-{self.heads}on{'x'.join(map(str, heads[1:]))}"
        super().__init__(op, (*rows, self.heads, self.head_size), dtype, layout, **given)

    def sequences(self):
        return nk.Sequences(self.lengths, self.slots) if len(self.shape) == 3 else None

    def layout_of(self, spec, shape):
        return spec.layout or packed

    def _extent(self):
        return self._name

    def _assembled(self, arrays):
        return {"seqs": self.sequences()} | arrays

    def _drawn(self, spec, shape, rng):
        return rng.normal(spec.mean or 0, spec.std or 1, shape).astype(spec.dtype or self.dtype)

    def _assert(self, results, expected, terms, rounded):
        """With 16-bit inputs the weights, and their gradients, may be rounded for the products that follow."""
        info = ml_dtypes.finfo(self.dtype)
        step = float(info.eps) / 2 if info.bits == 16 else 0
        for number, (got, want, size, moved) in enumerate(zip(results, expected, terms, rounded)):
            assert want.any() or self.may_be_zero or not self.size * self.keys, "the case is too weak: zeros would pass"
            usual = np.sqrt(np.square(want[np.isfinite(want)]).sum() / max(want.size, 1))
            assert_close(got, want, f"result {number}", level=usual + _SHARE * size, slack=step * moved)


class Attention(_Heads):
    """`batch` is (B, Tq, Tk), or a list of lengths. A mask, "bool" or added, hides a third of the keys."""

    def __init__(self, op, batch, heads, dtype=F32, layout=packed, /, **given):
        if isinstance(batch, tuple):
            extent, rows, self.key_rows = "x".join(map(str, batch)), batch[:2], batch[::2]
        else:
            self.lengths, self.slots = batch, None
            extent, rows, self.key_rows = _spelled_lengths(batch), (sum(batch),), (sum(batch),)
        self.keys = self.key_rows[-1]
        super().__init__(op, extent, rows, heads, dtype, layout, given)
        if op.endswith("_bwd") and ("mask" in given or len(rows) == 1 or (dtype, heads[2:]) != (F32, (64,))):
            self.slow_on = ["webgpu"]  # Each kind of gradient is three more shaders.
        self.constants = ("mask",) if "mask" in given else ()
        if "out" not in given and layout is not packed:
            self.outs = (A(layout=layout),) * (3 if op.endswith("_bwd") else 1)

    def inputs(self):
        inputs = super().inputs()
        return self._with_results(inputs) if "y" in inputs else inputs

    def assert_results(self, results, expected, inputs):
        given = {name: x for name, x in self._assembled(inputs).items() if name in ("mask", "seqs")}
        given |= {name: value for name, value in self.options.items() if name != "return_lse"}
        if self.op == "attention":
            terms = reference.attention(inputs["q"], inputs["k"], np.abs(inputs["v"]), **given)
            self._assert(results, expected, (terms, 1), (terms, 0))
        else:
            self._assert(results, expected, *_gradient_terms(inputs, given))

    def primal(self, inputs):
        point = {name: x for name, x in inputs.items() if name in ("q", "k", "v", "mask")}
        return point, self._with_results(inputs)

    def twin(self):
        if len(self.shape) == 4 and self.keys:
            return partial(super().twin(), return_lse="grad_lse" in self.arrays)
        return None

    def result_dtypes(self, inputs):
        return [self.dtype] * 3 if self.op.endswith("_bwd") else [self.dtype, self._real]

    def guard_of(self, name, values):
        return True if values.dtype == bool else super().guard_of(name, values)

    @property
    def _real(self):
        return F64 if self.dtype == F64 else F32

    def _defaults(self):
        names = [name for name in self.parameters if name in ("grad", "q", "k", "v", "y", "lse")]
        return {name: A() if name == "lse" else A(layout=self.layout) for name in names}

    def _with_results(self, inputs):
        arrays = {name: x for name, x in self._assembled(inputs).items() if name in ("q", "k", "v", "mask", "seqs")}
        y, lse = reference.attention(**arrays, **self.options, return_lse=True)
        return inputs | {"y": y.astype(inputs["y"].dtype), "lse": lse.astype(inputs["lse"].dtype)}

    def _values(self, name, spec, rng):
        if name == "mask":
            added = rng.normal(size=spec.shape)
            is_seen = rng.random(spec.shape) > 1 / 3
            return (
                is_seen if spec.dtype == "bool" else np.where(is_seen, added, -np.inf).astype(spec.dtype or self.dtype)
            )
        if name.endswith("lse"):
            return rng.normal(size=self.shape[:-1]).astype(self._real)
        rows = (*self.key_rows, self.kv_heads) if name in ("k", "v") else self.shape[:-1]
        return self._drawn(spec, (*rows, self.head_size if name in ("q", "k") else self.value_size), rng)


def _gradient_terms(inputs, given):
    """For each gradient: the size of its terms, and of those in the last product that it takes."""
    grad, q, k, v, y = (inputs[name].astype(np.float64) for name in ("grad", "q", "k", "v", "y"))
    found = [[np.zeros(x.shape) for x in (q, k, v)] for _ in range(2)]
    delta = (grad * y).sum(-1) - inputs.get("grad_lse", 0)
    for rows, (queries, keys, values, grads), weights, _, slope in by_sequence(q, k, v, grad, **given):
        offsets = delta[rows].T[..., None]
        pairs = abs(grads) @ abs(values).mT + abs(offsets), grads @ values.mT - offsets
        for (d_q, d_k, d_v), factor in zip(found, pairs):
            d_scores = abs(weights * factor * slope)
            d_q[rows] = (d_scores @ abs(keys)).swapaxes(0, 1)
            for total, terms in (d_k, d_scores.mT @ abs(queries)), (d_v, weights.mT @ abs(grads)):
                total[rows] = np.sum(np.split(terms, k.shape[-2]), 1).swapaxes(0, 1)
    return found


class Paged(_Heads):
    """`new` is each of B sequences' T tokens as a tuple (B, T), or a list of lengths. Each has `old` ones before.

    Pages are scattered, and there are pages and slots to spare. For attention, all that no query sees is NaN in the
    pages, and out of range in the table.
    """

    def __init__(self, op, new, old, heads, dtype=F32, layout=packed, /, page_size=16, **given):
        is_dense = isinstance(new, tuple)
        self.lengths, rows = ([new[1]] * new[0], new) if is_dense else (new, (sum(new),))
        self.old = [old] * len(self.lengths) if isinstance(old, int) else old
        extent = f"{'x'.join(map(str, new)) if is_dense else _spelled_lengths(new)}after{_spelled_lengths(self.old)}"
        count, random = len(self.lengths), np.random.default_rng(zlib.crc32(extent.encode()))
        self.slots = list(range(count)) if is_dense else random.permutation(count + 1)[:-1].tolist()
        self.keys = max(map(sum, zip(self.old, self.lengths)), default=0)
        self.page_size, columns = page_size, self.keys // page_size + 2
        self._table = random.permutation((count + 1) * columns).reshape(count + 1, columns)
        self.updated = ("k_pages", "v_pages", "lengths") if op == "append_kv" else ()
        super().__init__(op, f"{extent}-pages{page_size}", rows, heads, dtype, layout, given)

    def inputs(self):
        inputs = super().inputs()
        if self.op == "paged_attention":
            is_seen = np.zeros((*self._table.shape, self.page_size), bool)
            for slot, old, new in zip(self.slots, self.old, self.lengths):
                first = max(old - self.options["window"] + 1, 0) if self.options.get("window") else 0
                is_seen[slot].flat[first : old + new] = new > 0
            page, row = np.nonzero(~is_seen.reshape(-1, self.page_size))
            for name in "k_pages", "v_pages":
                inputs[name][self._table.ravel()[page], row] = np.nan
            inputs["page_table"][~is_seen.any(-1)] = np.iinfo(inputs["page_table"].dtype).max
        return inputs

    def run(self, arrays, out=None):
        results = super().run(arrays, out)
        assert (results[0] is None) == (self.op == "append_kv")
        return () if self.op == "append_kv" else results

    def assert_results(self, results, expected, inputs):
        if self.op == "append_kv":
            for got, want in zip(results, expected, strict=True):
                assert np.array_equal(bits(got), bits(want.astype(got.dtype)))
        else:
            [terms] = self.expected(inputs | {"v_pages": np.abs(inputs["v_pages"])})
            self._assert(results, expected, [terms], [terms])

    def result_dtypes(self, inputs):
        return [self.dtype]

    def guard_of(self, name, values):
        return -GUARD if name == "page_table" else super().guard_of(name, values)

    def _defaults(self):
        names = self.parameters[: self.parameters.index("seqs")]
        return {name: A("int32") if name in ("page_table", "lengths") else A(layout=self.layout) for name in names}

    def _values(self, name, spec, rng):
        if name == "page_table":
            return self._table.astype(spec.dtype or "int32")
        if name == "lengths":
            lengths = np.ones(len(self._table), spec.dtype or "int32")
            lengths[self.slots] = np.add(self.old, self.lengths if self.op == "paged_attention" else 0)
            return lengths
        rows = (self._table.size, self.page_size) if name.endswith("pages") else self.shape[:-2]
        size = self.value_size if name.startswith("v") else self.head_size
        return self._drawn(spec, (*rows, self.heads if name == "q" else self.kv_heads, size), rng)


def _spelled_lengths(lengths):
    return f"[{spelled(tuple(lengths)) if len(lengths) < 10 else f'{len(lengths)}seqs{sum(lengths)}'}]"


def both(*arguments, **given):
    return [Attention(op, *arguments, **given) for op in ("attention", "attention_bwd")]


def cached(*arguments, window=None, **given):
    options = {"window": window} if window else {}
    return [Paged("append_kv", *arguments, **given), Paged("paged_attention", *arguments, **given, **options)]


def slow_on(targets, *cases):
    """Where they would need kernels of their own, which take seconds to compile."""
    for case in cases:
        case.slow_on = targets
    return cases


CPU_AND_WGSL = "cpu", "webgpu"
HEADS, WIDE = (4, 2, 64), (4, 1, 128)
LENGTHS = [3, 0, 150, 1, 0, 70, 0]

EVERY_OP = [*both((2, 70, 100), HEADS), *cached((3, 1), [40, 0, 300], HEADS)]

OPTIONS = [
    *both((2, 20, 27), HEADS, causal=True, scale=0.2, window=9, softcap=1.5),
    *both((2, 20, 27), HEADS, mask=A("bool", (2, 1, 20, 27))),
    Attention("attention", (2, 20, 27), HEADS, causal=True, return_lse=True),
]

BANDS = [
    *both((1, 300, 300), HEADS, causal=True),
    *both((2, 130, 333), HEADS, causal=True, window=100),
    *both((1, 200, 70), HEADS, causal=True),
    *both((1, 260, 190), HEADS, window=40, scale=-0.1),
    Attention("attention", (2, 33, 33), HEADS, window=1),
    Attention("attention", (1, 200, 70), HEADS, causal=True, return_lse=True),
    Attention("attention", (1, 70, 70), HEADS, window=2**40, scale=0.0),
    Attention("attention_bwd", (1, 200, 70), HEADS, causal=True, grad_lse=A()),
]

FEW_QUERIES = [
    *both((2, 1, 1100), HEADS),
    *(Attention("attention", batch, HEADS, causal=True, return_lse=True) for batch in [(1, 3, 700), (1, 4, 2)]),
    Attention("attention", (1, 2, 900), HEADS, window=300, causal=True, softcap=2.0),
    Attention("attention", (3, 1, 200), HEADS, mask=A("bool", (3, 1, 1, 200))),
    Attention("attention", (1, 1, 1), HEADS),
]

SIZES = [
    *both((1, 90, 90), (6, 2, 64), causal=True),
    Attention("attention", (2, 1, 300), (22, 11, 50, 33)),
    Attention("attention", (1, 1, 300), (40, 1, 64)),
    *slow_on(
        ["webgpu"],
        *both((2, 37, 41), (3, 3, 1)),
        *both((1, 70, 100), (2, 1, 50, 33), causal=True),
        *both((1, 70, 100), (2, 2, 256), causal=True),
        Attention("attention", (1, 1, 300), (2, 2, 256)),
    ),
]

MASKS = [
    *both((2, 70, 130), HEADS, mask=A("bool", (2, 1, 1, 130)), causal=True),
    *both((2, 70, 3), HEADS, mask=A("bool", (4, 70, 3))),
    Attention("attention", (2, 3, 130), HEADS, mask=A(F32, (3, 130)), softcap=3.0),
    *slow_on(CPU_AND_WGSL, *both((2, 70, 130), HEADS, mask=A(F32, (70, 130)), softcap=3.0)),
]

PACKED = [
    *both(LENGTHS, HEADS, causal=True),
    *both(LENGTHS, HEADS, window=20),
    Attention("attention", [1, 2] * 200, HEADS, return_lse=True),
]

DTYPES = [
    Attention("attention", (2, 130, 200), WIDE, BF16, causal=True),
    *slow_on(CPU_AND_WGSL, Attention("attention_bwd", (2, 130, 200), WIDE, BF16, causal=True)),
    *slow_on(CPU_AND_WGSL, Attention("attention", (1, 130, 130), HEADS, F16)),
    Attention("attention", (1, 40, 50), (2, 1, 20), F64, causal=True, softcap=2.0),
    *slow_on(["cpu"], Attention("attention_bwd", (1, 40, 50), (2, 1, 20), F64, causal=True, softcap=2.0)),
]

MAGNITUDES = [
    Attention("attention", (1, 70, 300), (2, 1, 64), q=A(std=4), return_lse=True),
    Attention("attention", (1, 1, 20_000), (1, 1, 64), q=A(std=1e-3), v=A(mean=3)),
]

VIEWS = [
    *(case for layout in (by_head, fused) for case in both((2, 70, 100), HEADS, F32, layout, causal=True)),
    *both((2, 20, 30), HEADS, F32, stepped),
    Attention("attention", (2, 1, 200), HEADS, F32, by_head),
    *slow_on(["webgpu"], Attention("attention", (2, 70, 100), HEADS, F32, ragged)),
    Attention("attention", (2, 70, 70), HEADS, k=A(layout=same_rows), out="q"),
    Attention("attention_bwd", (2, 70, 70), HEADS, out=("grad", "k", "v")),
]

PAGED = [
    *cached([1, 0, 150, 3, 1], [500, 7, 30, 0, 15], HEADS),
    *cached([1, 40, 2], [700, 300, 0], HEADS, page_size=7, window=100),
    *cached((2, 40), [0, 90], HEADS, F32, pitched, page_size=1),
    *cached((2, 1), [3000, 100], HEADS, page_table=A("int64"), lengths=A("int64", layout=stepped)),
    *slow_on(CPU_AND_WGSL, *cached((2, 1), [3000, 100], WIDE, BF16)),
    *slow_on(["webgpu"], *cached((2, 2), [70, 100], (3, 3, 50, 33), page_size=256, k_pages=A(F16), v_pages=A(F16))),
    *cached((2, 1), 20, HEADS, k_pages=A(layout=stepped)),
    Paged("paged_attention", (2, 1), [200, 31], HEADS, F32, by_head, scale=0.3, softcap=2.0),
]

EMPTY = [
    *(case for batch in [(0, 3, 3), (2, 0, 3), (2, 3, 0), [], [0, 0]] for case in both(batch, HEADS)),
    Attention("attention", (2, 3, 0), HEADS, return_lse=True),
    *both((2, 3, 3), (0, 2, 64)),
    *(case for new in [(0, 1), (2, 0), [0, 0]] for case in cached(new, 5, HEADS)),
]

CASES = BANDS + FEW_QUERIES + SIZES + MASKS + PACKED + DTYPES + MAGNITUDES + VIEWS + PAGED + EMPTY

TINY = [
    *both((1, 5, 7), (2, 1, 3), causal=True),
    *both([2, 0, 3], (2, 1, 16), BF16, window=2),
    Attention("attention", (1, 3, 9), (1, 1, 16), F16, mask=A("bool", (3, 9)), softcap=2.0, return_lse=True),
    *cached([1, 0, 2], [5, 1, 0], (2, 1, 16), BF16, page_size=3),
]

LARGE = [
    *(
        case
        for dtype, heads, causal in [(BF16, HEADS, True), (F16, WIDE, False), (BF16, WIDE, True)]
        for case in both((2, 1100, 1300), heads, dtype, causal=causal)
    ),
    *(case for size in (1, 32, 80, 96, 192, 256) for case in both((2, 200, 300), (4, 2, size), BF16, causal=True)),
    *both((1, 300, 300), (4, 2, 192, 128), F16, causal=True),
    *both((1, 700, 300), WIDE, BF16, window=130, softcap=5.0, scale=-0.1),
    *both((2, 300, 333), WIDE, BF16, mask=A("bool", (2, 1, 300, 333))),
    *both((2, 300, 333), HEADS, F16, mask=A(F16, (4, 300, 333)), causal=True),
    *(case for heads in (HEADS, WIDE) for case in both([700, 0, 1, 129, 64, 3], heads, BF16, causal=True)),
    *(case for layout in (by_head, fused, shifted, flipped) for case in both((2, 200, 200), WIDE, BF16, layout)),
    Attention("attention", (2, 200, 200), WIDE, BF16, out=A(F32)),
    Attention("attention", (70_000, 1, 2), (1, 1, 64), BF16),
    *(Attention("attention", (2, queries, 5000), (8, 2, 128), BF16, causal=True) for queries in (1, 4, 20)),
    *cached((1, 1), 32767, (8, 2, 128), BF16),
    *cached((40, 1), list(range(0, 1000, 25)), (16, 2, 64), F16, page_size=32, window=300),
    *cached([1, 300, 0, 5, 1], [2000, 100, 3, 777, 0], WIDE, BF16, page_size=5),
    *cached([1, 30], [300, 9], HEADS, F64),
]


def cross_product():
    for dtype, size, causal in product((F32, F16, BF16, F64), (8, 64, 80, 128, 256), (False, True)):
        yield from both((2, 150, 170), (4, 2, size), dtype, causal=causal)
        yield from cached([1, 20], [300, 9], (4, 2, size), dtype)
    for dtype, kind in product((F32, BF16, F64), ("bool", None)):
        for shape in (2, 4, 40, 90), (90,), (40, 1), (2, 4, 1, 1):
            yield from both((2, 40, 90), HEADS, dtype, mask=A(kind, shape))
