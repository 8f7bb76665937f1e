"""A program that was planned for other sizes and scalars launches just what a new plan would, and is soon found."""

import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import nkern as nk
from nkern.core import registry, symbolic
from nkern.cpu.runtime import kernel as cpu_kernel
from nkern.dispatch import op as dispatch
from nkern.dispatch.cache import ProgramCache
from tests.support.checking import assert_close
from tests.support.targets import planning_afresh
from tests.targets.cuda.simulator import HostGpu, standing_in


class Log(list):
    def launch(self, plan, fixed, *values):
        places = [plan.value(value) for value in values]
        return lambda words, stream: self.append((fixed, *(words[place] for place in places)))


class Hopper:
    capability, multiprocessors = 90, 132

    def __init__(self, log):
        self.log = log

    def kernel(self, signature, block):
        def bind(plan, blocks, arguments, *maps):
            fixed = arguments.signature, arguments.args, block
            return self.log.launch(plan, fixed, blocks, arguments.constants, *(tuple(vars(m).values()) for m in maps))

        return SimpleNamespace(bind=bind, resident=lambda: 264)


@pytest.fixture(params=["cpu", "cuda", "webgpu"])
def planner(request, monkeypatch):
    """A device that runs nothing, and the log of what it was asked to allocate and to launch."""
    name, log = request.param, Log()
    with standing_in(HostGpu(Hopper(log))):
        if name not in ("cpu", "cuda", *nk.devices()):
            pytest.skip("no WebGPU adapter")
        device = registry.resolve(name)
        monkeypatch.setattr(device, "allocate", lambda nbytes, stream=0: (log.append(nbytes), next(addresses)))
        monkeypatch.setattr(device, "upload", lambda *_: None)
        monkeypatch.setattr("nkern.ops.checks.in_range", lambda *_: None)  # No memory lies at these addresses.
        addresses = iter(range(1 << 40, 1 << 62, 1 << 40))

        def on_cpu(plan, bound, lanes, chunks):
            return SimpleNamespace(launch=log.launch(plan, (bound.signature, bound.args), bound.constants, chunks))

        def on_webgpu(plan, step):
            places = tuple((x.offset, x.reach) for x in step.present)
            return log.launch(plan, step.shader(), step.uniform(), step.work, places)

        monkeypatch.setattr(cpu_kernel, "_Kernel", on_cpu)
        if name == "webgpu":
            monkeypatch.setattr(device.runtime, "prepare", on_webgpu)
        yield lambda *shape, dtype="bfloat16": nk.empty(shape, dtype=dtype, device=name), log


def in_place(x, s):
    return nk.mul(x, s, out=x)


def nf4(a):
    return nk.NF4Matrix(a(512, 256, dtype="uint8"), a(512, 8, dtype="float32"), (512, 512), 64)


def scan(a, n, s):
    x, state = a(n, 4, 64), a(2, 4, 64, 64, dtype="float32")
    return nk.time_mix_v7(x, x, x, x, x, x, state, seqs=nk.Sequences([n // 3, n - n // 3]))


CALLS = {
    "silu": lambda a, n, s: nk.silu(a(n, 1000)),
    "leaky_relu_bwd": lambda a, n, s: nk.leaky_relu_bwd(a(2, n, 64), a(2, n, 64), s),
    "gate of halves": lambda a, n, s: nk.silu_mul((x := a(n, 512))[:, :256], x[:, 256:]),
    "in place": lambda a, n, s: in_place(a(n, 96), s),
    "blend with a row": lambda a, n, s: nk.blend(a(n, 96), a(96), s, -s),
    "transposed copy": lambda a, n, s: nk.copy(a(n, 96).T),
    "rms_norm": lambda a, n, s: nk.rms_norm(a(4, n, 2048), a(2048), s),
    "layer_norm_bwd": lambda a, n, s: nk.layer_norm_bwd(a(n, 768), a(n, 768), a(768), a(768), s),
    "wide softmax": lambda a, n, s: nk.softmax(a(n, 300_000)[:50], scale=s) if n < 99 else None,
    "masked softmax": lambda a, n, s: nk.softmax(a(8, n, 128), scale=s, mask=a(n, 128)),
    "sum": lambda a, n, s: nk.sum(a(n, 512), 0),
    "take": lambda a, n, s: nk.take(a(100, 64), a(n, dtype="int32")),
    "linear": lambda a, n, s: nk.linear(a(n, 1024), a(2048, 1024), a(2048), activation="gelu"),
    "linear float32": lambda a, n, s: nk.linear(a(n, 256, dtype="float32"), a(512, 256, dtype="float32")),
    "linear nf4": lambda a, n, s: nk.linear(a(n, 512), nf4(a)),
    "weight gradient": lambda a, n, s: nk.matmul(a(n, 256).T, a(n, 512)),
    "token_shift": lambda a, n, s: nk.token_shift(a(2, n, 64), a(64), a(2, 64, dtype="float32"), update=True),
    "time_mix": scan,
    "attention": lambda a, n, s: nk.attention(a(2, n, 4, 64), (k := a(2, n, 2, 64)), k, causal=True, scale=s),
    "one query": lambda a, n, s: nk.attention(a(2, 1, 4, 64), (k := a(2, n, 2, 64)), k, softcap=s + 1),
    "attention_bwd": lambda a, n, s: nk.attention_bwd(*[a(1, n, 4, 64)] * 5, a(1, n, 4, dtype="float32"), scale=s),
    "sample": lambda a, n, s: nk.sample(a(n, 1000), a(n, dtype="float32"), temperature=s, top_p=min(s, 1.0)),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_adapted_program_launches_what_a_new_plan_would(name, planner):
    (array, log), draw, warm = planner, random.Random(name), ProgramCache()
    counts = [*range(20), 64, 128, 129, 256, 512, 4096, *(round(2 ** draw.uniform(0, 12)) for _ in range(60))]
    for rows in draw.sample(counts, len(counts)):
        scalar, seen = draw.choice([0.0, 1, draw.random(), draw.random() * 2]), []
        for cache in (warm, ProgramCache()):
            with mock.patch.object(dispatch, "_programs", cache):
                results = CALLS[name](array, rows, scalar)
            seen.append((repr(getattr(results, "shape", None)), log.copy()))
            log.clear()
        assert seen[0] == seen[1], rows
    assert any(len(variants) for variants in warm._variants.values())


@pytest.mark.parametrize("name", [name for name in CALLS if name != "wide softmax"])
def test_new_row_counts_and_scalars_are_seldom_planned(name, planner, new_programs):
    for rows in range(1000, 1400):
        CALLS[name](planner[0], rows, 1 / rows)
    assert 0 < sum(map(len, new_programs._variants.values())) <= 20


def test_the_cache_forgets_its_oldest_key():
    with planning_afresh(4) as cache:
        for rows in range(1, 7):
            assert_close(nk.relu(np.ones((rows, 2), np.float32)), np.ones((rows, 2)))
    assert [key[2][0][0] for key in cache] == [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (lambda x: nk.softmax(x, 1), lambda x: nk.softmax(x, 1.0)),
        (lambda x: nk.sum(x, (0, 1)), lambda x: nk.sum(x, (0, 1.0))),
        (lambda x: nk.group_norm(x, 2), lambda x: nk.group_norm(x, 2.0)),
        (lambda x: nk.rms_norm(x, eps=1.0), lambda x: nk.rms_norm(x, eps=-1.0)),
        (lambda x: nk.rms_norm(x, eps=1.0), lambda x: nk.rms_norm(x, eps=1 + 0j)),
        (lambda x: nk.softmax(x, scale=1.0), lambda x: nk.softmax(x, scale=float("nan"))),
        (lambda x: nk.softmax(x, scale=1.0), lambda x: nk.softmax(x, scale=1e39)),
    ],
)
def test_a_bad_option_is_refused_whatever_came_before(good, bad):
    x = np.ones((2, 4), np.float32)
    good(x)
    with pytest.raises(ValueError, match="expected"):
        bad(x)


def test_each_call_has_its_own_scalar(device):
    x = nk.asarray(np.ones(3, np.float32), device=device)
    numbers = [0.0, -0.0, 2, np.float32(0.5), True, float("nan"), 1e300, -1e300, 10**400, 3.0]
    expected = np.array([0.0, -0.0, 2, 0.5, 1, np.nan, np.inf, -np.inf, np.inf, 3], np.float32)
    found = np.array([nk.to_numpy(y)[0] for y in [nk.mul(x, number) for number in numbers]])
    np.testing.assert_array_equal(found, expected)


def test_a_trace_tells_apart_tuples_that_python_makes_in_the_same_memory():
    trace = symbolic.Trace()
    sizes, _ = trace.roots((3, 5), ())
    pinned, free = sizes[0], sizes[1]
    symbolic.concrete(pinned)
    values = [symbolic.apply(sum, (pinned, extra), free) for extra in range(20)]
    assert trace.compile(values)((3, 100))(()) == [103 + extra for extra in range(20)]
