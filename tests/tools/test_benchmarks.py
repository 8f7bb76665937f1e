"""The asv suite leaves no op out, its regression check tells a change from noise, and records reach the dashboard."""

import ast
import json
import random
import shutil
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import nkern as nk
from benchmarks import ROOT, Refusal, calls, commits
from benchmarks.history import cases, compare
from benchmarks.history.__main__ import main
from benchmarks.record import Case, Record
from benchmarks.suite.base import DEVICES
from benchmarks.suite.timer import SuiteTimer
from benchmarks.worker import Outcome, Worker
from nkern import reference
from nkern.bench.matmul import QUANTISED
from nkern.bench.problem import WrongResult
from tests.support.cases import EVERY_OP
from tests.support.targets import HARDWARE

NAMES = {case.op for case in EVERY_OP}
"""Those of the whole registry, as tests/ops/test_cases.py sees to."""
IMPORT = Case("startup.Import.track_time", ("cpu",))
RELU, TANH = (Case("ops.Large.track_time", ("cpu", "float32", op)) for op in ("relu", "tanh"))
LIMIT = 1.15

NEW_OPS = """
from nkern import reference
def twin(x, axis=-1, *, out=None): return softmax(x, axis, out=out)
def twin_bwd(grad, y, axis=-1, *, out=None):
    assert abs(y[0].sum() - 1) < 1e-3
    return softmax_bwd(grad, y, axis, out=out)
def unguessable(x, labels): pass
twin.__module__ = twin_bwd.__module__ = unguessable.__module__ = "nkern.ops.softmax"
reference.twin, reference.twin_bwd = reference.softmax, reference.softmax_bwd
__all__ = [*__all__, "twin", "twin_bwd", "unguessable"]
"""

quick = partial(cases.job, rounds=1, tiny=True)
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
    named = [dict(zip(cases.class_of(case).param_names, case.parameters)) for case in cases.matching([figure])]
    dtypes = {(op, target): set() for op in NAMES for target in DEVICES}
    for case in named:
        op = "dequantize" if case.get("op") in [f"dequantize_{form}" for form in QUANTISED] else case.get("op")
        if op in NAMES and "dtype" in case:
            dtypes[op, case["device"]].add(case["dtype"])
    assert len(NAMES) > 50
    assert [pair for pair, found in dtypes.items() if len(found) < 2] == []


def test_the_quick_check_reaches_every_benchmark_and_op():
    every, sample = cases.matching(), cases.sampled("cpu", widely=True)
    assert set(sample) < set(every)
    assert {case.benchmark for case in sample} == {case.benchmark for case in every}
    assert NAMES & {case.parameters[-1] for case in every} <= {case.parameters[-1] for case in sample}


def test_a_pattern_picks_one_op():
    assert {case.parameters[-1] for case in cases.matching([r"\brms_norm\b"])} == {"rms_norm"}


@pytest.mark.on(*HARDWARE)
def test_peak_memory_counts_an_ops_results(device):
    timer = SuiteTimer(device)
    x = timer.put(np.ones((256, 200), np.float32))
    nk.silu_mul_bwd(x, x, x)  # A benchmark's call is always planned already.
    assert timer.peak_bytes(lambda: nk.silu_mul_bwd(x, x, x)) == pytest.approx(2 * 256 * 200 * 4, rel=0.02)


def test_a_worker_measures_its_own_tree_and_outlives_a_crash(tree):
    append(tree, "import functools, os, time\ntime.sleep(0.5)\n")
    append(tree, "relu = functools.wraps(relu)(lambda x: os._exit(3))\ntanh = functools.wraps(tanh)(lambda x: x)\n")
    with Worker(tree) as worker:
        assert worker.run(quick(RELU)) == (None, "its process ended with status 3", True)
        assert "off the reference" in worker.run(quick(TANH)).note
        assert worker.run(quick(IMPORT)).value > 0.5
        assert worker.run(quick(RELU._replace(parameters=("cuda:99", "float32", "relu")))).skipped


def test_a_worker_gives_up_on_a_job_that_hangs():
    with Worker(patience=0.5) as worker:
        assert worker.run(partial(time.sleep, 60)).failed
        assert worker.run(partial(abs, -2)).value == 2


def test_a_new_op_gets_its_workloads_and_a_tree_keeps_no_yardstick_of_its_own(tree):
    shutil.rmtree(tree / "nkern/bench")
    (tree / "benchmarks").mkdir()
    (tree / "benchmarks/__init__.py").write_text("raise ImportError")
    append(tree, NEW_OPS)
    with Worker(tree) as worker:
        for op, runs in [("twin", True), ("twin_bwd", True), ("unguessable", False)]:
            outcome = worker.run(quick(RELU._replace(parameters=("cpu", "float32", op))))
            assert not outcome.failed, outcome.note
            assert outcome.skipped != runs


def test_what_another_tree_lacks_is_skipped_and_what_it_gets_wrong_is_not(tree):
    append(tree, "del rope\n__all__ = []\n")
    append(tree, "group_norm = lambda x, num_groups, weight, bias: None\nblend = lambda *arrays: len(0)\n")
    with Worker(tree) as worker:
        for op, lacks in [("rope", True), ("group_norm_channels_last", True), ("blend", False)]:
            outcome = worker.run(quick(RELU._replace(parameters=("cpu", "float32", op))))
            assert (outcome.skipped, outcome.failed) == (lacks, not lacks), outcome.note


def test_the_yardstick_imports_only_the_public_api():
    nodes = [node for path in ROOT.glob("nkern/bench/*.py") for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    imported = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level:
            imported |= {f"{node.module}.{each.name}" for each in node.names}
    assert {name for name in imported if name.startswith("nkern")} == {"nkern", "nkern.reference"}


def test_a_folder_is_compared_without_git(tree, capsys):
    append(tree, "import time\ntime.sleep(1)\n")
    record = tree / "record.jsonl"
    assert main(["compare", str(tree / "nkern"), "-b", "Import", "--json", str(record)]) == 0
    assert "1 compared, 0 skipped, 0 regressed" in capsys.readouterr().out
    assert Record.load(record).outcomes[IMPORT].value["old"] > 1


@pytest.mark.parametrize("op", ["softmax", "linear"])
def test_the_scalars_and_row_counts_that_are_timed_are_new(op, monkeypatch):
    seen = []

    def spy(x, *others, scale=1.0):
        seen.append((len(x), np.float32(scale)))
        return reference.softmax(x, scale=scale) if op == "softmax" else reference.linear(x, *others)

    monkeypatch.setattr(nk, op, spy)
    timed = calls.Calls("cpu", "default", op, 300)
    warm = len(seen)
    assert len(timed.row_counts) == 4
    first, second = seen[warm : warm + 300], seen[warm + 300 : warm + 600]
    assert first == second != sorted(first)
    assert len(set(first) - set(seen[:warm])) == 300
    if timed.scalar:
        call = timed.new_scalar()
        before = set(seen)
        for _ in range(100):
            call()
        assert len(set(seen) - before) == 100
        monkeypatch.setattr(nk, op, lambda x, scale: reference.softmax(x, scale=0.25))
        with pytest.raises(WrongResult):
            timed.new_scalar()


def noisy(cost, spread, seed):
    draw = random.Random(seed)
    return lambda: Outcome(cost * draw.lognormvariate(0, spread))


@pytest.mark.parametrize(("slowdown", "spread", "caught"), [(1.3, 0.07, 200), (1, 0.07, 0), (1, 1, 0), (0.5, 1, 0)])
def test_votes_tell_a_slowdown_from_noise(slowdown, spread, caught):
    def regressed(seed):
        old, new = noisy(1, spread, 2 * seed), noisy(slowdown, spread, 2 * seed + 1)
        return all(compare.judge(old, new, 1, LIMIT, lead).failed for lead in compare.LEADS)

    assert sum(map(regressed, range(200))) == pytest.approx(caught, rel=0.03)


@pytest.mark.parametrize(
    ("old", "new", "power", "regressed"),
    [
        (Outcome(2), Outcome(3), 1, True),
        (Outcome(2), Outcome(3), -1, False),
        (Outcome(3), Outcome(2), -1, True),
        (Outcome(1), Outcome(failed=True), 1, True),
        (Outcome(1), Outcome(), 1, True),
        (Outcome(failed=True), Outcome(1), 1, False),
        (Outcome(), Outcome(), 1, False),
    ],
)
def test_a_higher_cost_or_a_new_failure_is_a_regression(old, new, power, regressed):
    assert compare.judge(lambda: old, lambda: new, power, LIMIT, 4).failed == regressed


def test_a_report_fails_on_a_regression_and_refuses_to_pass_on_nothing(capsys):
    assert compare.report({RELU: Outcome({"ratio": 1.1}), TANH: Outcome()})
    assert not compare.report({RELU: Outcome({"ratio": 1.3}, failed=True)})
    assert f"+30%  {RELU}" in capsys.readouterr().out
    with pytest.raises(Refusal, match="no GPU"):
        compare.report({RELU: Outcome(note="no GPU")})


def test_processor_time_counts_work_and_not_waiting():
    def work_and_wait():
        done = time.process_time() + 0.02
        while time.process_time() < done:
            pass
        time.sleep(0.3)

    assert 0.02 <= SuiteTimer("cpu").processor_time(work_and_wait) < 0.3


@needs_git
def test_records_of_two_machines_join_one_dashboard(tmp_path):
    pytest.importorskip("asv")
    from benchmarks.history import dashboard, plugin

    board, head = dashboard.Dashboard(tmp_path), commits.resolve("HEAD")
    assert {case for each in board.benchmarks.values() for case in plugin.cases_of(each)} == set(cases.matching())
    with commits.exported(head) as tree:
        digest = commits.source_digest(tree)
    about = {"commit": head, "source_digest": digest, "benchmarks": {RELU.benchmark: cases.class_of(RELU).version}}
    with Worker() as worker:
        for machine, case, seconds in [("desk", RELU, 3.0), ("desk", TANH, 4.0), ("rack", RELU, 0.5)]:
            record = Record.start(worker, [], tmp_path / "record.jsonl", machine=machine, **about)
            record.add(case, Outcome(seconds))
            board.add(Record.load(record.path))
    with pytest.raises(Refusal, match="other source"):
        board.add(replace(record, about=record.about | {"source_digest": "edited"}))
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
        ("compare ./docs", "or a folder of that name that holds nkern"),  # No branch can have this name.
        ("compare HEAD -b no_such_op", "no benchmark matches no_such_op"),
        ("compare HEAD -b (", "not a regular expression"),
        ("compare HEAD -b track_flops", "choose track_time"),
        ("record no-such-folder/record.json", "cannot write"),
    ],
)
def test_bad_input_gets_a_clear_error(arguments, message, capsys):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
