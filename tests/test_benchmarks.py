"""The asv suite leaves no op out, its regression check tells a change from noise, and records reach the dashboard."""

import json
import math
import random
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest

import nkern as nk
from benchmarks.history import ROOT, Refusal, cases, commits, compare
from benchmarks.history.__main__ import main
from benchmarks.history.cases import Case
from benchmarks.history.records import Record
from benchmarks.history.worker import Outcome, Worker
from benchmarks.suite.stand import Stand
from nkern.bench.matmul import QUANTISED
from nkern.core import registry
from tests.cases import PUBLIC_OPS

IMPORT = Case("startup.Import.track_time", ("cpu",))
RELU, TANH = (Case("ops.Large.track_time", ("cpu", "float32", op)) for op in ("relu", "tanh"))
LIMIT = 1.15

needs_git = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")


@pytest.fixture
def tree(tmp_path):
    """A copy of the package, to spoil."""
    shutil.copytree(ROOT / "nkern", tmp_path / "nkern")
    return tmp_path


def append(tree, source):
    with (tree / "nkern/__init__.py").open("a") as file:
        file.write(source)


@pytest.mark.parametrize("figure", ["track_time", "track_share_of_a_copy", "track_peak_memory"])
def test_every_op_has_a_benchmark_on_every_target_in_several_dtypes(figure):
    named = [dict(zip(case.owner.param_names, case.parameters)) for case in cases.matching([figure])]
    dtypes = {(op, target): set() for op in PUBLIC_OPS for target in registry.TARGETS}
    for case in named:
        op = "dequantize" if case.get("op") in [f"dequantize_{form}" for form in QUANTISED] else case.get("op")
        if op in PUBLIC_OPS and "dtype" in case:
            dtypes[op, case["device"]].add(case["dtype"])
    assert len(PUBLIC_OPS) > 50
    assert [pair for pair, found in dtypes.items() if len(found) < 2] == []


def test_the_quick_check_reaches_every_benchmark_and_op():
    every, sample = cases.matching(), cases.sampled("cpu", widely=True)
    assert set(sample) < set(every)
    assert {case.benchmark for case in sample} == {case.benchmark for case in every}
    assert set(PUBLIC_OPS) & {case.parameters[-1] for case in every} <= {case.parameters[-1] for case in sample}


def test_a_pattern_picks_one_op():
    assert {case.parameters[-1] for case in cases.matching([r"\brms_norm\b"])} == {"rms_norm"}


@pytest.mark.on("cpu", "webgpu", "cuda")
def test_peak_memory_counts_an_ops_results(device):
    stand = Stand(device)
    x = stand.put(np.ones((256, 200), np.float32))
    assert stand.peak_bytes(lambda: nk.silu_mul_bwd(x, x, x)) == pytest.approx(2 * 256 * 200 * 4, rel=0.02)


def test_a_worker_measures_its_own_tree_and_outlives_a_crash(tree):
    append(tree, "import os, time\ntime.sleep(0.5)\nrelu = lambda x: os._exit(3)\ntanh = lambda x: x\n")
    with Worker(tree, rounds=1, tiny=True) as worker:
        assert worker.measure(RELU) == (None, "its process ended with status 3")
        assert "off the reference" in worker.measure(TANH).note
        assert worker.measure(IMPORT).value > 0.5
        assert worker.measure(RELU._replace(parameters=("cuda:99", "float32", "relu"))).skipped


def noisy(cost, spread, seed):
    draw = random.Random(seed)
    return lambda: Outcome(cost * draw.lognormvariate(0, spread))


@pytest.mark.parametrize(("slowdown", "spread", "caught"), [(1.3, 0.07, 200), (1, 0.07, 0), (1, 1, 0), (0.5, 1, 0)])
def test_votes_tell_a_slowdown_from_noise(slowdown, spread, caught):
    def regressed(seed):
        old, new = noisy(1, spread, 2 * seed), noisy(slowdown, spread, 2 * seed + 1)
        return all(compare.judge(old, new, 1, LIMIT, lead).regressed for lead in compare.LEADS)

    assert sum(map(regressed, range(200))) == pytest.approx(caught, rel=0.03)


@pytest.mark.parametrize(
    ("old", "new", "power", "regressed"),
    [
        (2, 3, 1, True),
        (2, 3, -1, False),
        (3, 2, -1, True),
        (1, None, 1, True),
        (1, math.nan, 1, True),
        (None, 1, 1, False),
        (math.nan, math.nan, 1, False),
    ],
)
def test_a_higher_cost_or_a_new_failure_is_a_regression(old, new, power, regressed):
    assert compare.judge(lambda: Outcome(old), lambda: Outcome(new), power, LIMIT, 4).regressed == regressed


def test_a_report_fails_on_a_regression_and_refuses_to_pass_on_nothing(capsys):
    assert compare.report({RELU: compare.Verdict(False, 1.1), TANH: compare.Verdict(False)})
    assert not compare.report({RELU: compare.Verdict(True, 1.3)})
    assert f"+30%  {RELU}" in capsys.readouterr().out
    with pytest.raises(Refusal, match="no GPU"):
        compare.report({RELU: compare.Verdict(False, note="no GPU")})


def test_processor_time_counts_work_and_not_waiting():
    def work_and_wait():
        done = time.process_time() + 0.02
        while time.process_time() < done:
            pass
        time.sleep(0.3)

    assert 0.02 <= Stand("cpu").processor_time(work_and_wait) < 0.3


@needs_git
def test_records_of_two_machines_join_one_dashboard(tmp_path):
    pytest.importorskip("asv")
    from benchmarks.history import dashboard, plugin

    board, head = dashboard.Dashboard(tmp_path), commits.resolve("HEAD")
    assert {case for each in board.benchmarks.values() for case in plugin.cases_of(each)} == set(cases.matching())
    with commits.exported(head) as tree:
        digest = commits.source_digest(tree)
    for machine, case, seconds in [("desk", RELU, 3.0), ("desk", TANH, 4.0), ("rack", RELU, 0.5)]:
        figures = [(case.benchmark, case.parameters, seconds, "")]
        record = Record(head, digest, {"machine": machine}, "3.11", {case.benchmark: case.owner.version}, figures)
        record.save(tmp_path / "record.json")
        board.add(Record.load(tmp_path / "record.json"))
    with pytest.raises(Refusal, match="other source"):
        board.add(replace(record, source_digest="edited"))
    board.publish()

    order = plugin.cases_of(board.benchmarks[RELU.benchmark])
    for machine, expected in [("desk", {RELU: 3.0, TANH: 4.0}), ("rack", {RELU: 0.5})]:
        (graph,) = board.pages.glob(f"graphs/**/machine-{machine}/**/{RELU.benchmark}.json")
        ((_, values),) = json.loads(graph.read_text())
        assert {case: value for case, value in zip(order, values) if value} == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare no-such-commit", "cannot find the commit 'no-such-commit'"),
        ("compare HEAD -b no_such_op", "no benchmark matches no_such_op"),
        ("compare HEAD -b (", "not a regular expression"),
        ("compare HEAD -b track_flops", "choose track_time"),
        ("record no-such-folder/record.json", "cannot write"),
    ],
)
def test_bad_input_gets_a_clear_error(arguments, message, capsys):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
