"""The shaders that the listed cases call for, found by planning each case and launching nothing."""

from functools import partial
from itertools import chain, product, repeat
from unittest import mock

import numpy as np

import nkern as nk
from nkern.dispatch import op as dispatch
from nkern.dispatch.cache import ProgramCache
from nkern.ir.schema import OPS
from nkern.wgsl.params import tuning
from nkern.wgsl.runtime import memory
from tests.families import rwkv
from tests.families.recurrence import Scan
from tests.support import fused
from tests.support.cases import cases_for
from tests.support.checking import BF16, F16, F32, A
from tests.support.layouts import Placed, packed, ragged

_FLOATS = (F32, F16, BF16)
_DTYPES = (*_FLOATS, "uint8", "int32", "int64")
_TUNINGS = (tuning.HARDWARE._replace(packs_halves=True), tuning.SOFTWARE)


def variants(gpu):
    """In the order of their first use, under each tuning."""
    found = {}

    def prepare(plan, step):
        shader = step.shader()

        def launch(words, stream):
            found[shader.among([memory.number_of(words[arg]) for arg in shader.args])] = None

        return launch

    with mock.patch.object(gpu.runtime, "prepare", prepare), mock.patch.object(gpu, "upload", lambda *_: None):
        for call in _calls():
            for each in _TUNINGS:
                with mock.patch.object(gpu, "tuning", each), mock.patch.object(dispatch, "_programs", ProgramCache()):
                    call()
    return list(found)


def _calls():
    yield from map(_case, [*cases_for("webgpu"), Scan("token_shifts", (2, 3), 8, mixes=A(shape=(9, 8)))])
    yield from map(_case, rwkv.cross_product())
    for source, result, layout in product(_DTYPES, _DTYPES, (packed, ragged)):
        yield partial(nk.copy, _blank((3, 200), source, layout), out=_blank((3, 200), result, layout))
    for dtype, shape in product(_FLOATS, [(3, 7), (70, 256), (3, 40_001)]):
        weight = (_blank(shape, dtype),)
        # The public functions would go on to read the scales.
        yield partial(OPS["quantize_int8"].run, weight, (), None)
        yield from (partial(OPS["quantize_nf4"].run, weight, (size,), None) for size in (7, 64))
    for dtype, width in product(_FLOATS, (7, 256, 4096, 50257)):
        arrays = _blank((3, width), dtype), _blank((3,), F32)
        for options in ({}, {"temperature": 0}, {"top_p": 0.9, "top_k": 2}):
            yield partial(nk.sample, *arrays, **options)
    yield from _fused()


def _fused():
    x, wide = _blank((3, 200), F32), _blank((3, 50257), F16)
    yield from (partial(fused.curves, x), partial(fused.softmax, wide), partial(fused.layer_norm.bwd, x, x, x[0], x[0]))
    yield from (partial(fused.pairs, x, _blank((200,), dtype)) for dtype in _DTYPES)
    yield partial(fused.gated_norm.bwd, wide, wide, wide, wide[0], 1e-6)


def _case(case):
    def blank(spec, like):
        return _blank(like.shape, spec.dtype or like.dtype, case.layout_of(spec, like.shape))

    def call():
        with mock.patch("nkern.ops.quantize._refuse_non_finite"):  # It would read scales that nothing has written.
            specs = zip(chain(case.outs, repeat(A())), case.run(arrays))
        if "out" not in case.parameters:
            return
        outs = tuple(arrays[spec] if isinstance(spec, str) else y if y is None else blank(spec, y) for spec, y in specs)
        case.run(arrays, outs if len(outs) > 1 else outs[0])

    arrays = {name: blank(case.arrays[name], x) for name, x in case.inputs().items()}
    return call


def _blank(shape, dtype, layout=packed):
    return Placed(np.zeros(shape, dtype), "webgpu", layout).array
