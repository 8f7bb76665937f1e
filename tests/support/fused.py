"""Functions for `nk.fuse`, some of them drawn from a seed, and the checks of one against itself in float64."""

import random

import numpy as np
import pytest

import nkern as nk
from tests.support.checking import F32, F64, as_tuple, assert_close, noise
from tests.support.layouts import GUARD, Placed, packed

LAST = {"axis": -1, "keepdims": True}
QUICK_TO_COMPILE = pytest.mark.parametrize(
    "target", ["webgpu", "cuda", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("cpu", "simulator"))]
)
"""For what is settled before a target sees it. Each function costs the CPU a second."""


@nk.fuse
def gated_norm(x, gate, weight, eps):
    x = x * nk.silu(gate)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


@nk.fuse
def softmax(x):
    e = np.exp(x - x.max(**LAST))
    return e / e.sum(**LAST)


@nk.fuse
def layer_norm(x, weight, bias):
    return (x - x.mean(**LAST)) / np.sqrt(x.var(**LAST) + 1e-5) * weight + bias


@nk.fuse
def scaled_sum(x, y, scale):
    return x + y * scale


@nk.fuse
def curves(x):
    return np.exp(x), np.expm1(x), np.log(x), np.log1p(x), np.sin(x), np.cos(x), np.sqrt(x), np.tanh(x), np.sign(x)


@nk.fuse
def pairs(a, b):
    return a**b, a / b, np.maximum(a, b), np.minimum(a, b), a < b, a >= b, a != b, np.where(a, b, 7)


def gated_arguments(shape=(3, 200), dtype=F32):
    return noise(shape, dtype), noise(shape, dtype, 1), noise(shape[-1], dtype, 2), 1e-6


_FORMS = """
    A + B; A - B; A * B / 2; A / (1 + B * B); -A; abs(A); A * s; s - A; np.sign(A) * B; np.square(A) / 3
    np.tanh(A) ** 3; (1 + abs(A)) ** -0.5; (1 + abs(A)) ** np.tanh(B); 2 ** np.sin(A); (2 + np.cos(A)) ** s
    np.sqrt(1 + A * A); np.exp(np.tanh(A)); np.expm1(-abs(A)); np.log(0.5 + abs(A)); np.log1p(A * A); np.sin(A)
    np.cos(A); np.maximum(A, B); np.minimum(A, 0.3); np.clip(A, -0.7, s); np.where(A > 0.1, A, B); A * (B <= 0.2)
    np.where((A < 0.4) & ~(B >= 0.9), B, 0.5); np.where((A != 0.6) | (B == 0.7), A, B); np.where(A > 0.1, np.log(A), B)
    nk.silu(A); nk.gelu(A); nk.gelu(A, "tanh"); nk.relu(A + 0.1); nk.sigmoid(A); nk.tanh(A); nk.softplus(A)
    nk.squared_relu(A) / 3; nk.leaky_relu(A + 0.1, s); nk.elu(A + 0.1, 0.5); nk.silu_mul(A, A); scaled_sum(A, B, s)
"""
_REDUCTIONS = "B + A.sum(**LAST) / 16; B - np.mean(A, **LAST); B / (1 + A.var(**LAST)); B * A.max(**LAST) / 3"
_ENDS = "A; A; A; A, B; A.sum(-1); A.min(-1) + np.max(A, axis=-1); A, B.mean(**LAST); A.var(-1), B"


def listed(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


def drawn(seed):
    """A function's text, the function, and its arguments. Each form is well conditioned on its operands."""
    rng = random.Random(seed)

    def filled(forms):
        form = rng.choice(listed(forms))
        return form.replace("LAST", "#").replace("A", names[-1]).replace("B", rng.choice(names)).replace("#", "LAST")

    names, lines = ["w", "y", "x"], []
    for step in range(rng.randint(3, 8)):
        lines.append(f"v{step} = {filled(f'{_REDUCTIONS}; B - A.min(**LAST)' if rng.random() < 0.25 else _FORMS)}")
        names.append(f"v{step}")
    lines.append(f"last = {names[-1]} + x * w - y")
    names.append("last")
    lines.append(f"return {filled(_ENDS)}")
    text = "def drawn(x, y, w, s):\n" + "".join(f"    {line}\n" for line in lines)
    exec(text, scope := {"np": np, "nk": nk, "LAST": LAST, "scaled_sum": scaled_sum.__wrapped__})
    batch, rows, width = rng.choice([1, 2]), rng.choice([1, 3]), rng.choice([1, 5, 16, 37, 72])
    others = [(batch, rows, width), (width,), (rows, width), (batch, 1, width), (batch, rows, 1), (1,)]
    shapes = others[0], rng.choice(others), rng.choice(others)
    arrays = [noise(shape, seed=3 * seed + place) / 2 for place, shape in enumerate(shapes)]
    return text, nk.fuse(scope["drawn"]), (*arrays, rng.uniform(0.5, 1.5))


def placed(arguments, device):
    return [nk.asarray(x.copy(), device=device) if isinstance(x, np.ndarray) else x for x in arguments]


def widened(arguments):
    return [x.astype(F64) if isinstance(x, np.ndarray) and x.dtype.kind not in "biu" else x for x in arguments]


def expected(function, arguments):
    with np.errstate(all="ignore"):
        return as_tuple(function.__wrapped__(*widened(arguments)))


def differences(function, grads, arguments, step=2e-6):
    """The gradient of each floating array, by central differences in float64."""
    wide = widened(arguments)

    def slope(x, index):
        middle, ends = x[index], []
        for x[index] in (middle + step, middle - step):
            with np.errstate(all="ignore"):
                ends.append([np.array(y, F64) for y in as_tuple(function.__wrapped__(*wide))])
        x[index] = middle
        return sum((g * (up - down)).sum() for g, up, down in zip(grads, *ends)) / (2 * step)

    return [
        np.reshape([slope(x, index) for index in np.ndindex(x.shape)], x.shape) if x.dtype == F64 else None
        for x in wide
        if isinstance(x, np.ndarray)
    ]


def check(function, arguments, device, layout=packed, level=None):
    """The results, written among guards."""
    wanted, dtype = expected(function, arguments), next(x.dtype for x in arguments if x.dtype.kind not in "biu")
    inputs = [Placed(x, device, layout, GUARD) if np.ndim(x) else x for x in arguments]
    outs = [Placed(np.ones(np.shape(y), bool if y.dtype == bool else dtype), device) for y in wanted]
    arrays = tuple(out.array for out in outs)
    given = [x.array if isinstance(x, Placed) else placed([x], device)[0] for x in inputs]
    function(*given, out=arrays if len(arrays) > 1 else arrays[0])
    for number, (out, want) in enumerate(zip(outs, wanted)):
        if want.dtype == bool:
            np.testing.assert_array_equal(out.read(), want)
        else:
            assert_close(out.read(), want, f"result {number}", level=level and level + np.abs(want).max(initial=0))
    assert all(x.is_untouched() for x in inputs if isinstance(x, Placed))


def check_gradients(function, arguments, device, level=None):
    wanted = expected(function, arguments)
    grads = [np.asarray(noise(np.shape(y), seed=9 + place)) for place, y in enumerate(wanted)]
    given = placed(grads, device)
    found = as_tuple(function.bwd(tuple(given) if len(given) > 1 else given[0], *placed(arguments, device)))
    slopes = differences(function, grads, arguments)
    assert any(want is not None and want.any() for want in slopes)
    for number, (got, want) in enumerate(zip(found, slopes, strict=True)):
        assert (got is None) == (want is None)
        if want is not None:
            assert_close(got, want, f"gradient {number}", level=level and level + np.abs(want).max(), slack=1e-8)
