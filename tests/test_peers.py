"""The comparison with other libraries, and the page that it writes."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("matplotlib")

from benchmarks.peers import publish, rivals
from benchmarks.peers.record import Record
from benchmarks.peers.torch_rigs import CpuRig
from benchmarks.peers.workers import Failure
from nkern.bench.problem import Problem
from nkern.bench.workloads import WORKLOADS

PAGE = "Before\n<!-- cpu -->\nStale\n<!-- /cpu -->\nAfter\n"


def test_a_run_is_recorded_and_published(tmp_path):
    flags = (
        "--device cpu --only bandwidth rows calls products --peers eager --ops softmax --dtypes float32 "
        "--widths 100 200 400 --elements 800 --formats fused --x-dtype float32 --rows 3 --shapes 20x200"
    )
    command = [sys.executable, "-m", "benchmarks.peers", *flags.split(), "--jobs=1", "--json", tmp_path / "a run.json"]
    output = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True).stdout
    record = Record.load(tmp_path / "a run.json")
    (case, timing), (cost,), (race,) = (
        next(iter(record.bandwidth.items())),
        record.calls.values(),
        record.products.values(),
    )
    assert (record.arguments, case.rows, timing.nbytes, race.flops) == (flags, 8, 2 * 800 * 4, 2 * 3 * 20 * 200)
    assert (case.op, [(each.format, each.shape) for each in record.products]) == ("softmax", [("fused", (20, 200))])

    assert [(each.rows, each.width) for each in record.rows] == [(3, 100), (3, 200), (3, 400)]
    few = next(iter(record.rows.values()))

    page = tmp_path / "performance.md"
    page.write_text(PAGE)
    publish.publish(record, "cpu", page)
    text = page.read_text()
    for ratio in (
        *(each.rivals["eager"] / each.seconds for each in (timing, few)),
        cost["numpy"] / cost["eager"],
        race.speed_up,
    ):
        assert f"{ratio:.2f}" in output and f"{ratio:.2f}" in text
    assert text.startswith("Before") and text.endswith("After\n") and "Stale" not in text
    assert "figures/cpu.widths.svg" in text and "torch eager" in (tmp_path / "figures" / "cpu.widths.svg").read_text()

    with pytest.raises(ValueError, match=r"no section 'gpu', expected one of \['cpu'\]"):
        publish.publish(record, "gpu", page)
    record.bandwidth[case] = Failure("wrong")
    with pytest.raises(ValueError, match="1 measurements failed"):
        publish.publish(record, "cpu", page)
    assert page.read_text() == text


def test_a_rival_that_lacks_an_op_or_gets_it_wrong_is_left_out(monkeypatch):
    pytest.importorskip("jax")
    from benchmarks.peers import eager

    problem = Problem(CpuRig("cpu"), 3, 200, "float32")
    assert list(rivals.checked(problem, WORKLOADS["layer_norm_bwd"], ["eager", "jax"])) == ["eager", "jax"]
    assert list(rivals.checked(problem, WORKLOADS["blend"], ["eager", "jax"])) == ["eager"]
    monkeypatch.setattr(eager, "relu", eager.tanh)
    assert list(rivals.checked(problem, WORKLOADS["relu"], ["eager", "jax"])) == ["jax"]
