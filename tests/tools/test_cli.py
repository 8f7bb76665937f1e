"""The `nkern` command."""

import subprocess
import sys

import numpy as np
import pytest

import nkern as nk
from nkern.bench.timer import Timer
from nkern.cli import bench, main
from nkern.core import registry
from tests.support import ROOT, children
from tests.support.targets import HARDWARE


@pytest.fixture
def short_bench(monkeypatch):
    monkeypatch.setattr(bench, "OPS", ("softmax", "rms_norm_bwd"))
    monkeypatch.setattr(Timer, "shape", (64, 1024))
    monkeypatch.setattr(Timer, "uncached_bytes", 2**19)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout


def test_info_lists_the_devices_and_versions():
    output = python("-m", "nkern", "info")
    assert output.startswith(f"nkern {nk.__version__}")
    lines = [line.split() for line in output.splitlines()]
    assert ["numpy", np.__version__] in lines
    assert ["cpu", *registry.resolve("cpu").describe().split()] in lines


def test_info_counts_the_threads_that_kernels_use(monkeypatch):
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 37)
    assert registry.resolve("cpu").describe().endswith(", 37 threads")


def test_info_says_what_a_missing_target_needs(monkeypatch, capsys):
    def count():
        raise nk.DeviceError("install a driver")

    monkeypatch.setattr("nkern.wgsl.device.count", count)
    assert main(["info"]) == 0
    assert "webgpu  missing: install a driver" in capsys.readouterr().out


def info_on(device, fault):
    """What `nkern info` says of a device whose compiler has this fault."""
    import contextlib
    import io
    from unittest import mock

    from nkern.cli import info, main

    target = device.partition(":")[0]
    compilers = {
        "cpu": "numba.core.compiler.compile_extra",
        "cuda": "nkern.cuda.runtime.compiler.to_cubin",
        "webgpu": "nkern.wgsl.runtime.pipelines.wgsl_of",
    }
    info._devices_of = lambda each, lines=info._devices_of: lines(each) if each == target else []
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if fault:
            stack.enter_context(mock.patch(compilers[target], side_effect=RuntimeError(fault)))
        main(["info"])
    return next(line.split(maxsplit=1)[1] for line in output.getvalue().splitlines() if line.startswith(f"  {device} "))


@pytest.mark.on(*HARDWARE)
def test_info_lists_a_device_only_if_it_compiles_now(device):
    assert nk.to_numpy(nk.add(nk.asarray([1, 2], dtype="float32", device=device), 2)).tolist() == [3, 4]  # Now cached.
    assert children.run(info_on, device, None) == registry.resolve(device).describe()
    assert children.run(info_on, device, "no luck") == "missing: a kernel fails with RuntimeError: no luck"


@pytest.mark.on(*HARDWARE)
def test_bench_prints_a_line_for_each_op(device, short_bench, capsys):
    assert main(["bench", "--device", device, "--dtype", "float32"]) == 0
    output, progress = capsys.readouterr()
    assert output.startswith(f"{device}: ")
    assert "[2/2] compiling and timing rms_norm_bwd" in progress
    lines = {words[0]: words[1:] for words in map(str.split, output.splitlines()) if words}
    for op, rows in [("softmax", 2 * 64), ("rms_norm_bwd", 3 * 64 + 2)]:
        time, unit, rate, _ = lines[op]
        seconds = float(time) * {"us": 1e-6, "ms": 1e-3}[unit]
        assert float(rate) == pytest.approx(rows * 1024 * 4 / seconds / 1e9, rel=0.03, abs=0.06)
    products = [line.split() for line in output.splitlines() if line.startswith(("1 row,", "128 rows,"))]
    assert [words[2] for words in products] == ["float32", "nf4", "float32"]
    for rows, _, _, time, unit, _, rate in products:
        seconds = float(time) * {"us": 1e-6, "ms": 1e-3}[unit]
        assert float(rate) == pytest.approx(2 * int(rows) * 64 * 1024 / seconds / 1e9, rel=0.03, abs=0.06)


def test_bench_fails_on_a_wrong_result_and_times_the_rest(short_bench, monkeypatch, capsys):
    monkeypatch.setattr(nk, "softmax", np.zeros_like)
    monkeypatch.setattr(nk, "linear", lambda x, weight, *bias, **rest: np.zeros((len(x), weight.shape[0])))
    assert main(["bench", "--device", "cpu", "--dtype", "float32"]) == 1
    output = capsys.readouterr().out
    assert "softmax on cpu is off the reference by 1.0e+00" in output
    assert "linear (1 row, nf4) on cpu is off the reference by 1.0e+00" in output
    assert output.count("rms_norm_bwd") == 1
    assert "agrees" not in output


def test_bench_refuses_an_unknown_device(capsys):
    assert main(["bench", "--device", "tpu"]) == 1
    assert capsys.readouterr().err.startswith("nkern: device is 'tpu', expected")


def test_the_command_imports_no_other_array_library():
    loaded = python("-c", "import sys, nkern.cli; print(*sys.modules)").split()
    assert "nkern.cli.bench" in loaded
    assert not {"torch", "jax", "cupy"} & set(loaded)
