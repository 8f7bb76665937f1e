"""Fine-tune a language model without nkern's kernels and with them, and print the curve, time and memory of each.

    python examples/finetune.py
    torchrun --standalone --nproc-per-node 2 examples/finetune.py

Under torchrun the processes share each batch, so the curves are those of one process.
"""

import argparse
import ctypes
import gc
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import nkern.torch


class Run(NamedTuple):
    losses: list[float]
    seconds: float
    """Of the median step, as the first one compiles."""
    peak: str


def train(model: torch.nn.Module, batches: torch.Tensor, learning_rate: float) -> Run:
    """Train on each batch in turn. Any dropout is seeded, so that two runs can be compared."""
    model.train()
    torch.manual_seed(0)
    if dist.is_initialized():
        model = DistributedDataParallel(model)
        batches = batches[:, dist.get_rank() :: dist.get_world_size()]
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    peak, losses, times = watch_memory(batches.device), [], []
    for batch in batches.contiguous():
        start = time.perf_counter()
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach()
        if dist.is_initialized():
            dist.all_reduce(loss)
            loss /= dist.get_world_size()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    return Run(losses, statistics.median(times), peak())


def watch_memory(device: torch.device) -> Callable[[], str]:
    """What will give the peak from now on: of torch's tensors on a GPU, and on Linux's CPU of the whole process."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return lambda: f"{torch.cuda.max_memory_allocated() >> 20}"
    try:
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # Or glibc would keep what the last run freed.
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, TypeError):
        return lambda: "unknown"
    return lambda: f"{int(Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0]) >> 10}"


def compare(load: Callable[[], torch.nn.Module], batches: torch.Tensor, learning_rate: float) -> Iterator[str]:
    """The lines of the report. Only one model is in memory at a time."""
    theirs = train(load(), batches, learning_rate)
    model = load()
    yield f"patched {nkern.torch.patch(model, fused_loss=True)}"
    ours = train(model, batches, learning_rate)
    yield "step       patched unpatched"
    for step, (loss, expected) in enumerate(zip(ours.losses, theirs.losses), 1):
        yield f"{step:<8} {loss:9.5f} {expected:9.5f}"
    yield f"ms/step  {ours.seconds * 1e3:9.1f} {theirs.seconds * 1e3:9.1f}"
    yield f"peak MiB {ours.peak:>9} {theirs.peak:>9}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder (default: %(default)s)")
    add("--text", type=Path, default=Path(__file__).with_name("perplexity.txt"), help="UTF-8, to learn from")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--steps", type=int, default=20, help="default: %(default)s")
    add("--batch", type=int, default=2, help="sequences in a step, over all processes (default: %(default)s)")
    add("--length", type=int, default=128, help="tokens in a sequence (default: %(default)s)")
    add("--learning-rate", type=float, default=2e-5, help="default: %(default)s")
    options = parser.parse_args(argv)
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    if options.steps < 1 or options.length < 2 or options.batch < 1 or options.batch % processes:
        parser.error(f"expected 1 or more steps, a length of 2 or more, and a batch that {processes} divides")
    try:
        text = options.text.read_text("utf-8-sig")
        tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text).input_ids)
    except (OSError, ValueError) as error:
        sys.exit(f"finetune: {error}")
    if len(tokens) < options.length:
        parser.error(f"the text has {len(tokens)} tokens, expected {options.length} or more")

    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    if processes > 1:
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    windows, seeded = tokens.unfold(0, options.length, 1), torch.Generator().manual_seed(0)
    batches = windows[torch.randint(len(windows), (options.steps, options.batch), generator=seeded)]

    def load() -> torch.nn.Module:
        try:
            return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device)
        except (OSError, ValueError) as error:
            sys.exit(f"finetune: {error}")

    for line in compare(load, batches.to(options.device), options.learning_rate):
        if processes == 1 or dist.get_rank() == 0:
            print(line, flush=True)
    if processes > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
