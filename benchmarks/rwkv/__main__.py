"""Time RWKV-7 with seeded weights beside the `rwkv` package. Results are checked; a * marks a missed goal."""

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np

from benchmarks.peers import measure
from benchmarks.peers.workers import Failure, Worker
from benchmarks.rwkv import ours, peer, rehearsal
from benchmarks.rwkv.inputs import SIZES, Case, Outcome
from nkern.cli import DTYPES

SECTIONS = ("decode", "batch", "prompt", "profile", "int8", "nf4", "scan", "replay", "memory")
DEFAULTS = {
    "cuda": ("7B", "float16", 48, ["decode", "batch", "prompt", "int8", "scan", "replay", "memory"]),
    "webgpu": ("3B", "float16", 48, ["decode", "replay", "memory"]),
    "cpu": ("0.4B", "bfloat16", 24, ["decode", "int8", "replay", "memory"]),
}
"""The size, the dtype, how many steps are timed, and the sections."""

_GOALS = {
    "cuda": {"limit": 0.6, "decode": 2, "int8": 1.3, "batch": 25, "prompt": 1, "scan": 1, "replay": 3e-6},
    "webgpu": {"limit": 0.3, "replay": 15e-6},
    "cpu": {"decode": 1.5},
}
# How far the logits of a whole model may be from the peer's, which also rounds its residual stream.
_ERRORS = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.1, "int8": 0.1, "nf4": 0.6}
_FLAT_BYTES = 4 << 20
_REPLAYED_OPS = 500


class Run:
    """nkern's figures come first, while the peer's kernel is still being built."""

    def __init__(self, options: argparse.Namespace, us: Worker, them: Worker) -> None:
        self._us, self._them, self._goals = us, them, _GOALS[options.device]
        self._started, self.failed = time.perf_counter(), False
        self._base = Case("decode", options.device, options.size, options.dtype, tokens=options.steps)
        self.cases = [case for section in SECTIONS if section in options.only for case in self._cases(section, options)]
        self._found: dict[Case, Outcome] = {}

    def _cases(self, section: str, options: argparse.Namespace) -> list[Case]:
        base, sampled = self._base, self._base._replace(temperature=1.0)
        batch, prompt = base._replace(sequences=options.batch), base._replace(op="prompt", tokens=options.prompt)
        profiled = [base._replace(tokens=1)] + [batch._replace(tokens=1)] * ("batch" in options.only)
        return {
            "decode": [base, sampled],
            "batch": [batch],
            "prompt": [prompt],
            "profile": [case._replace(op="profile") for case in profiled + [prompt] * ("prompt" in options.only)],
            "scan": [prompt._replace(op="scan", sequences=8)],
            "replay": [base._replace(op="replay", tokens=_REPLAYED_OPS)],
            "memory": [sampled._replace(op="memory", size="tiny", tokens=options.memory_tokens)],
        }.get(section) or [base._replace(quantize=section)]

    def say(self, text: str) -> None:
        print(f"{time.perf_counter() - self._started:3.0f} s  {text}", flush=True)

    def measure_ours(self) -> None:
        speed = (
            self._try(self._us, ours.bandwidth, self._base._replace(op="copy")) if self._base in self.cases else None
        )
        for case in self.cases:
            found = self._try(self._us, getattr(ours, case.op), case)
            if isinstance(found, Outcome):
                self._found[case] = found
            if found is not None:
                self.say(f"{case.label}: {self._described(case, found, speed)}")

    def measure_peer(self) -> None:
        base = self._base
        if base.device == "webgpu":
            if base in self._found:
                self._check_two_layers()
            return
        if base in self._found:
            ways = [(peer.decode, base._replace(dtype=dtype)) for dtype in DTYPES]
            ways = ways if base.device == "cpu" else [(peer.decode_graph, base), (peer.decode, base._replace(tokens=8))]
            self._compare(base, ways)
        for case in self._found:
            if case.op == "prompt" or (case.op == "scan" and case.device == "cuda"):
                self._compare(case, [(getattr(peer, case.op), case)])

    def _described(self, case: Case, found: Any, speed: float | None) -> str:
        if case.op == "profile":
            return f"\n{found}"
        if case.op == "memory":
            mark = " *" * (max(found) > _FLAT_BYTES)
            return f"grew {found[0] / 2**20:.2f} MiB on the host and {found[1] / 2**20:.2f} MiB on the device{mark}"
        if case.op == "replay":
            mark = " *" * (found.seconds > self._goals.get("replay", np.inf))
            return f"{found.seconds * 1e6:.2f} us an op, in all{mark}; {self._checked(found.result, np.ones(1), 0)}"
        tokens = case.timed_tokens
        text = f"{found.seconds * 1e3:.3f} ms, {tokens / found.seconds:,.1f} tokens/s"
        if case == self._base and speed:
            nbytes = ours.weight_bytes(case.config, case.dtype)
            share = self._marked("limit", nbytes / speed / found.seconds)
            return f"{text}, {share} of the limit ({nbytes / 1e9:.2f} GB at a copy's {speed / 1e9:,.0f} GB/s)"
        if case.op == "decode" and case != self._base and (one := self._found.get(self._base)):
            goal = case.quantize or ("batch" if case.sequences > 1 else "")
            sampled = f" at temperature {case.temperature:g} and top_p {ours.TOP_P}" if case.temperature else ""
            ratio = self._marked(goal, tokens * one.seconds / found.seconds)
            check = self._checked(found.result, one.result, _ERRORS[case.quantize or case.dtype])
            return f"{text}{sampled}, {ratio} times one greedy {case.dtype} sequence; {check}"
        return text

    def _compare(self, case: Case, ways: list[tuple[Callable[[Case], Outcome], Case]]) -> None:
        found, times = self._found[case], []
        for function, theirs in ways:
            if outcome := self._try(self._them, function, theirs._replace(op=f"peer's {function.__name__}")):
                check = self._checked(found.result, outcome.result, max(_ERRORS[case.dtype], _ERRORS[theirs.dtype]))
                self.say(f"{case.label}: the peer takes {outcome.seconds * 1e3:.3f} ms ({outcome.note}); {check}")
                times.append(outcome.seconds)
        if times:
            self.say(f"{case.label}: {self._marked(case.op, min(times) / found.seconds)} times the peer at its best")

    def _check_two_layers(self) -> None:
        """The peer has no WebGPU, and a whole model would take it too long on the CPU."""
        case = self._base._replace(op="check", layers=2, vocabulary=1024)
        found = self._try(self._us, ours.logits, case)
        expected = self._try(self._them, peer.logits, case._replace(device="cpu", dtype="float32"))
        if found is not None and expected is not None:
            self.say(f"two layers against the peer on the CPU: {self._checked(found, expected, _ERRORS[case.dtype])}")

    def _try(self, worker: Worker, function: Callable[[Case], Any], case: Case) -> Any:
        outcome = worker.run(function, case)
        if isinstance(outcome, Failure):
            self.say(f"{case.label}: FAILED: {outcome.reason[-1500:]}")
            self.failed = True
            return None
        return outcome

    def _marked(self, goal: str, figure: float) -> str:
        return f"{figure:.2f}{'*' * (figure < self._goals.get(goal, 0))}"

    def _checked(self, found: np.ndarray, expected: np.ndarray, tolerance: float) -> str:
        found, expected = np.broadcast_arrays(found.astype(np.float64), expected.astype(np.float64))
        error = np.sqrt(np.square(found - expected).sum() / np.square(expected).sum())
        self.failed |= not error <= tolerance
        return f"results {'agree within' if error <= tolerance else 'are WRONG by'} {error:.1e}"


def _compile(run: Run, us: Worker, processes: int) -> None:
    """A failure is left for the measurement to report."""
    gpu = us.pool.submit(ours.capability, run.cases[0])
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        for _ in range(processes):
            pool.submit(rehearsal.warm)
        loader = gpu.result()
        us.pool.submit(measure.describe, "cuda")
        for share in range(processes):
            pool.submit(rehearsal.compile_share, run.cases, *loader, share, processes)


def main() -> int:
    options = _parser().parse_args()
    for name, default in zip(("size", "dtype", "steps", "only"), DEFAULTS[options.device]):
        setattr(options, name, getattr(options, name) or default)
    with closing(Worker({}, options.patience)) as us, closing(Worker({}, options.patience)) as them:
        run, device = Run(options, us, them), options.device
        theirs = run.cases[0]._replace(device="cpu" if device == "webgpu" else device)
        wanted = not options.no_peer and bool({"decode", "prompt", "scan"} & set(options.only))
        prepared = them.pool.submit(peer.prepare, theirs) if wanted else None
        if device == "cuda" and options.jobs > 1:
            _compile(run, us, options.jobs)
        run.say(us.pool.submit(measure.describe, device).result())
        if prepared and device == "cpu":
            prepared.exception()  # An import would take cores from what is timed.
        run.measure_ours()
        if prepared:
            run.say(f"FAILED: {error}" if (error := prepared.exception()) else prepared.result())
            run.measure_peer()
    return int(run.failed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rwkv", description=__doc__)
    parser.add_argument("--device", choices=DEFAULTS, default="cpu")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, help="most are compared with decode")
    parser.add_argument("--size", choices=SIZES, help="default: 7B on CUDA, 3B on WebGPU, 0.4B on the CPU")
    parser.add_argument("--dtype", choices=DTYPES, help="default: bfloat16 on the CPU, and otherwise float16")
    parser.add_argument("--steps", type=int, help="decoding steps to time")
    parser.add_argument("--batch", type=int, default=64, help="sequences; default: %(default)s")
    parser.add_argument("--prompt", type=int, default=4096, help="tokens, for scan too; default: %(default)s")
    parser.add_argument("--memory-tokens", type=int, default=10_000, help="default: %(default)s")
    parser.add_argument("--no-peer", action="store_true", help="leave out the rwkv package, and the checks against it")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16) - 3, help="compiling processes")
    parser.add_argument("--patience", type=float, default=300, help="seconds for one figure; default: %(default)s")
    return parser


if __name__ == "__main__":
    sys.exit(main())
