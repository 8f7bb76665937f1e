"""The first token of a new process. The peer is transformers, on the same model."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.numpy import save_file

import nkern as nk
from benchmarks.models import SIZES, Checkpoint
from benchmarks.peers.libraries import Peer
from benchmarks.peers.options import positive
from benchmarks.peers.report import Results, Table, ratio, speed_up

PEERS = (Peer("transformers", "transformers"),)

_RWKV, _PROMPT = "rwkv", "The capital of France is"
_TRANSFORMERS = """
import sys, transformers
name, device, prompt = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name).to(device)
tokens = model.generate(**tokenizer(prompt, return_tensors="pt").to(device), max_new_tokens=2, do_sample=False)
print(tokenizer.decode(tokens[0]), flush=True)
"""


class Case(NamedTuple):
    device: str
    model: str
    cache: str
    rounds: int


def add_options(add: Callable[..., object]) -> None:
    usual = ["HuggingFaceTB/SmolLM2-135M-Instruct", _RWKV]
    add("--models", nargs="+", default=usual, help=f"folders or names; {_RWKV} is a tiny seeded one")
    add("--caches", nargs="+", choices=("warm", "empty"), default=["warm", "empty"], help="of nkern's kernels")
    add("--rounds", type=positive, default=3, help="turns that each library takes (default: %(default)s)")


def cases(options: argparse.Namespace) -> Iterator[Case]:
    return (Case(options.device, model, cache, options.rounds) for model in options.models for cache in options.caches)


def measure(case: Case, peers: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        model = _tiny_rwkv(folder) if case.model == _RWKV else case.model
        ours = ["-m", "nkern", "generate", model, "--device", case.device, "--prompt", _PROMPT, "--max-new-tokens", "2"]
        commands = {"nkern": ours}
        if peers and case.model != _RWKV and case.cache == "warm":
            commands["transformers"] = ["-c", _TRANSFORMERS, model, case.device, _PROMPT]

        def seconds(command: list[str]) -> float:
            empty = {"NKERN_CACHE_DIR": tempfile.mkdtemp(dir=folder)} if case.cache == "empty" else {}
            return _until_its_first_line(command, empty)

        if case.cache == "warm":
            seconds(ours)
        laps = [list(map(seconds, commands.values())) for _ in range(case.rounds)]
    medians = dict(zip(commands, map(statistics.median, zip(*laps))))
    return {"seconds": medians.pop("nkern"), "peers": medians}


def _tiny_rwkv(folder: str) -> str:
    tensors = Checkpoint(SIZES["tiny"]._replace(vocabulary=256), "cpu", "float32")
    save_file({name: nk.to_numpy(x) for name, x in tensors.items()}, path := f"{folder}/model.safetensors")
    return path


def _until_its_first_line(command: list[str], environment: dict[str, str]) -> float:
    """-P keeps the current folder off the path, where it may hold another nkern."""
    environment = os.environ | {"PYTHONPATH": str(Path(nk.__path__[0]).parent)} | environment
    start, pipe = time.perf_counter(), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-P", *command], env=environment, stdout=pipe, stderr=pipe) as child:
        line, seconds = child.stdout.readline(), time.perf_counter() - start
        _, errors = child.communicate()
    if child.returncode or _PROMPT.encode() not in line:
        raise RuntimeError(errors.decode(errors="replace"))
    return seconds


def report(results: Results) -> Iterator[Table]:
    cells = {}
    for case, figures in results.items():
        times = {name: f"{each:.1f}" for name, each in {"nkern": figures["seconds"], **figures["peers"]}.items()}
        cells[case.model, case.cache] = times | {"speed-up": ratio(speed_up(figures))}
    note = "From the start of Python until `nkern generate` has printed two tokens. The model's files are on the disk."
    yield Table("Seconds", ["model", "kernel cache"], cells, note)
