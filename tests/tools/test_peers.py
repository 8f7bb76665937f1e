"""The comparison with other libraries, and the pages that it writes."""

import sys
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")
pytest.importorskip("matplotlib")

import torch

import nkern as nk
from benchmarks import Refusal
from benchmarks.models import LlamaSize
from benchmarks.peers import libraries, publish, sections
from benchmarks.peers.__main__ import Run, main
from benchmarks.peers.libraries import eager
from benchmarks.peers.torch_timers import CpuTimer
from benchmarks.record import Record
from benchmarks.worker import Outcome
from nkern.bench.problem import Problem
from nkern.bench.workloads import WORKLOADS
from tests.support.gguf_models import gguf_of

SMALL = {
    "attention": "--device cpu --work training query --tokens 40 --sequences 1 --heads 2 --sizes 8 --groups 2",
    "bandwidth": "--device webgpu --ops softmax_bwd --dtypes float32 --widths 64 --elements 128",
    "row_counts": "--device cpu --peers eager --ops softmax --dtype float32 --widths 200 --rows 3",
    "calls": "--device cpu --ops softmax silu_mul",
    "fuse": "--device webgpu --ops softmax_bwd --work kernels --rows 3 --width 200",
    "ggml": "--device cpu --formats q5_0 --rows 1 --shapes 20x608",
    "gguf": "--device cpu GGUF --steps 3 --prompt 40 --rounds 1",
    "losses": "--device cpu --peers eager --rows 3 --classes 200 --depth 200",
    "matmul": "--device webgpu --formats fused --rows 3 --shapes 20x200",
    "models": "--device cpu --size tiny --dtype float32 --work decode prompt --prompt 40",
    "recurrences": "--device cpu --dtype float32 --heads 2 --time 2x40 --memory 1x40",
    "rwkv": "--device webgpu --size tiny --work decode time_mix --prompt 8",
    "start": "--device cpu --models rwkv --caches warm --rounds 1 --peers",
    "training": "--device cpu --peers eager --work softmax --rows 2",
}


class QuickTimer(CpuTimer):
    def gather(self, host, rows):
        return host[rows]


@pytest.fixture(scope="module")
def problem():
    return Problem(QuickTimer("cpu"), 150, 1024, "float32")


def rows_of(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]


def test_a_run_is_recorded_and_published(tmp_path, capsys):
    flags = "bandwidth --device cpu --peers eager --ops softmax --dtypes float32 --widths 100 200 400 --elements 800"
    assert main([*flags.split(), "--json", str(tmp_path / "a run.jsonl")]) == 0
    record = Record.load(tmp_path / "a run.jsonl")
    assert record.about["command"] == f"python -m benchmarks.peers {flags}"
    assert [case.parameters[-2:] for case in record.outcomes] == [(8, 100), (4, 200), (2, 400)]
    figures = [outcome.value for outcome in record.outcomes.values()]
    assert {each["bytes"] for each in figures} == {2 * 800 * 4}

    publish.publish(record, "cpu", tmp_path)
    text = (tmp_path / "results/cpu.md").read_text("utf-8")
    speed_ups = ["softmax", *(f"{each['peers']['eager'] / each['seconds']:.2f}" for each in figures)]
    assert speed_ups in rows_of(text) and speed_ups in rows_of(capsys.readouterr().out)
    assert "(../figures/cpu.width.svg)" in text and "eager" in (tmp_path / "figures/cpu.width.svg").read_text("utf-8")

    record.add(next(iter(record.outcomes)), Outcome(note="wrong", failed=True))
    with pytest.raises(Refusal, match="1 measurements for cpu failed"):
        publish.publish(record, "cpu", tmp_path)
    assert (tmp_path / "results/cpu.md").read_text("utf-8") == text


@pytest.mark.parametrize("name", sections.NAMES)
def test_each_section_measures_and_tabulates_its_cases(name, tmp_path):
    run = Run([name, *(str(gguf_of(tmp_path / "a.gguf")) if word == "GGUF" else word for word in SMALL[name].split())])
    record = Record({}, {run.options.device: "a device"}, {}, {"command": name})
    if run.options.device == "webgpu" and "webgpu" not in nk.devices():
        pytest.skip("no webgpu")
    for case in run.cases:
        record.add(case, Outcome(run.section.measure(case.parameters, [peer.name for peer in run.peers])))
    assert all(outcome.value["seconds"] > 0 for outcome in record.outcomes.values())
    _, _, first, *_ = rows_of(publish.page(record))
    assert float(next(filter(None, first[::-1])).replace(",", "")) >= 0


@pytest.mark.parametrize("name", WORKLOADS)
def test_torch_computes_the_same_op(problem, name):
    workload = WORKLOADS[name]
    try:
        call = workload.call(eager, problem.inputs(workload).converted(torch.from_numpy))
    except AttributeError:
        pytest.skip("torch has no such op")
    problem.check(workload, call())


def test_torchs_ops_and_gradients_need_no_entry(problem, monkeypatch):
    for name in ("silu", "silu_bwd", "softmax"):
        monkeypatch.delattr(eager, name)
    for name in ("silu", "silu_bwd", "silu_mul_bwd", "softmax", "softmax_bwd"):
        assert list(libraries.checked(problem, WORKLOADS[name], ["eager"])) == ["eager"]


def test_a_peer_that_lacks_an_op_or_gets_it_wrong_is_left_out(problem, monkeypatch):
    pytest.importorskip("jax")
    assert list(libraries.checked(problem, WORKLOADS["layer_norm_bwd"], ["eager", "jax"])) == ["eager", "jax"]
    assert list(libraries.checked(problem, WORKLOADS["blend"], ["eager", "jax"])) == ["eager"]
    monkeypatch.setattr(eager, "relu", eager.tanh)
    assert list(libraries.checked(problem, WORKLOADS["relu"], ["eager", "jax"])) == ["jax"]


def test_each_librarys_step_is_timed_and_ligers_globals_reach_no_other(monkeypatch):
    theirs = pytest.importorskip("transformers.models.llama.modeling_llama")
    training, rotary, calls = sections.named("training"), theirs.apply_rotary_pos_emb, []

    def apply_liger_kernel_to_llama(model):
        theirs.apply_rotary_pos_emb = lambda *given: calls.append(model) or rotary(*given)

    liger = SimpleNamespace(apply_liger_kernel_to_llama=apply_liger_kernel_to_llama)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", liger)
    monkeypatch.setitem(training.MODELS, "cpu", (LlamaSize(1, 200, 200, 1, 1, 50, True), torch.float32, (2, 5)))
    for name, step in training.steps("cpu", ["liger", "eager"]).items():
        assert step() > 0 and len(calls) == 1 and theirs.apply_rotary_pos_emb is rotary, name
    case = training.Case("cpu", "step", 0)
    figures = training.measure(case, ["eager", "liger"])
    assert figures["peers"].keys() == {"eager", "liger"} and min(figures["seconds"], figures["logits"]) > 0
    assert list(training.report({case: figures}))[-1].title == "A Llama's step"
