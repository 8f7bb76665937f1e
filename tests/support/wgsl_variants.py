"""The shaders that the listed cases call for, found by planning each case and launching nothing."""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from itertools import chain, product, repeat
from typing import NamedTuple
from unittest import mock

import numpy as np

import nkern as nk
from nkern import reference
from nkern.wgsl.params import tuning
from nkern.wgsl.runtime import memory
from nkern.wgsl.runtime.pipelines import binding_types
from tests.families import rwkv
from tests.families.quantize import Quantize
from tests.families.recurrence import Scan
from tests.families.sample import Sample
from tests.support import fused
from tests.support.cases import cases_for
from tests.support.checking import BF16, F16, F32, A, assert_close, check_twice, noise, spelled
from tests.support.layouts import Placed, packed, ragged
from tests.support.matrices import INT8, NF4, Format
from tests.support.planning import planned_only, unchecked_scales
from tests.support.targets import planning_afresh

_FLOATS = (F32, F16, BF16)
_DTYPES = (*_FLOATS, "uint8", "int32", "int64")
_TUNINGS = (tuning.HARDWARE._replace(packs_halves=True), tuning.SOFTWARE)


class Trial(NamedTuple):
    """Calls, and the check of their results."""

    name: str
    plan: Callable
    check: Callable


def planned(gpu):
    """Each trial with each tuning, and its variants, with whether each binds a buffer twice that it writes."""
    found = {}

    def prepare(plan, step):
        shader = step.shader()

        def launch(words, stream):
            buffers = [memory.number_of(words[arg]) for arg in shader.args]
            variant = shader.among(buffers)
            written = [buffer for buffer, kind in zip(buffers, binding_types(variant)[1:]) if kind == "storage"]
            found[variant] = found.get(variant) or len(set(written)) < len(written)

        return launch

    with mock.patch.object(gpu.runtime, "prepare", prepare), mock.patch.object(gpu, "upload", lambda *_: None):
        for trial, each in product(_trials(), _TUNINGS):
            found.clear()
            with tuned(gpu, each):
                trial.plan()
            yield trial, each, dict(found)


@contextlib.contextmanager
def tuned(gpu, chosen):
    with mock.patch.object(gpu, "tuning", chosen), planning_afresh():
        yield


def _trials():
    cases = [*cases_for("webgpu"), Scan("token_shifts", (2, 3), 8, mixes=A(shape=(9, 8))), *rwkv.cross_product()]
    for dtype, shape in product(_FLOATS, [(3, 7), (70, 256), (3, 40_001)]):
        cases += [Quantize(form, shape, dtype) for form in (INT8, NF4, Format(7))]
    for dtype, width in product(_FLOATS, (7, 256, 4096, 50257)):
        cases += [
            Sample((3, width), dtype, **options) for options in ({}, {"temperature": 0}, {"top_p": 0.9, "top_k": 2})
        ]
    yield from (Trial(case.name, _case(case), partial(check_twice, case, "webgpu")) for case in cases)
    for checker, *arguments in [*product([_check_cast], _DTYPES, _DTYPES, (packed, ragged)), *_fused()]:
        check = partial(checker, *arguments)
        yield Trial(f"{checker.__name__} {spelled(tuple(arguments[:1]))}", partial(planned_only, check), check)


def _fused():
    x, wide = np.abs(noise((3, 200))), noise((3, 50257), F16)
    yield fused.check, fused.curves, [x], "webgpu"
    yield fused.check, fused.softmax, [wide], "webgpu"
    yield from ((fused.check, fused.pairs, [x, (x[0] % 3 + 1).astype(dtype)], "webgpu") for dtype in _DTYPES)
    yield fused.check_gradients, fused.layer_norm, [noise((3, 20)), *noise((2, 20))], "webgpu"
    yield fused.check_gradients, fused.gated_norm, fused.gated_arguments((3, 20)), "webgpu"
    yield (_check_wide_gradient,)


def _check_cast(source, result, layout):
    values = np.arange(600).reshape(3, 200) % 251
    x, out = Placed(values.astype(source), "webgpu", layout), Placed(np.ones_like(values, result), "webgpu", layout)
    nk.copy(x.array, out=out.array)
    assert np.array_equal(out.read(), values)


def _check_wide_gradient():
    grad, x, weight = noise((3, 50257), seed=1), noise((3, 50257)), noise(50257, seed=2)
    found = fused.layer_norm.bwd(*fused.placed((grad, x, weight, weight), "webgpu"))
    for got, want in zip(found, reference.layer_norm_bwd(grad, x, weight, weight), strict=True):
        assert_close(got, want)


def _case(case):
    def blank(spec, like):
        values = np.zeros(like.shape, spec.dtype or like.dtype)
        return Placed(values, "webgpu", case.layout_of(spec, like.shape)).array

    def call():
        arrays = {name: blank(case.arrays[name], x) for name, x in inputs().items()}
        with unchecked_scales():
            specs = zip(chain(case.outs, repeat(A())), case.run(arrays))
        if "out" not in case.parameters:
            return
        outs = tuple(arrays[spec] if isinstance(spec, str) else y if y is None else blank(spec, y) for spec, y in specs)
        case.run(arrays, outs if len(outs) > 1 else outs[0])

    inputs = cache(lambda: {name: np.broadcast_to(x.dtype.type(0), x.shape) for name, x in case.inputs().items()})
    return call
