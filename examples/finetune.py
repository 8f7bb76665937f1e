"""Fine-tune a language model twice, with nkern's kernels and without, and print both loss curves.

    python examples/finetune.py
    torchrun --standalone --nproc-per-node 2 examples/finetune.py

Under torchrun the processes share each batch, so the curves are those of one process.
"""

import argparse
import copy
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import nkern.torch


def losses(model: torch.nn.Module, batches: torch.Tensor, learning_rate: float) -> Iterator[float]:
    """Train on each batch in turn. Dropout stays off, so that two runs can be compared."""
    if dist.is_initialized():
        model = DistributedDataParallel(model)
        batches = batches[:, dist.get_rank() :: dist.get_world_size()]
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    for batch in batches.contiguous():
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach()
        if dist.is_initialized():
            dist.all_reduce(loss)
            loss /= dist.get_world_size()
        yield loss.item()


def compare(model: torch.nn.Module, batches: torch.Tensor, learning_rate: float) -> Iterator[str]:
    """The lines of the report, as they become known."""
    patched = copy.deepcopy(model)
    yield f"patched {nkern.torch.patch(patched)}"
    with torch.no_grad():
        ours, theirs = (each(batches[0]).logits for each in (patched, model))
    yield f"logits differ by {(ours - theirs).abs().max() / theirs.abs().max():.1e} of the largest"
    yield "step   patched unpatched"
    curves = zip(losses(patched, batches, learning_rate), losses(model, batches, learning_rate))
    for step, (loss, expected) in enumerate(curves, 1):
        yield f"{step:4} {loss:9.5f} {expected:9.5f}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder (default: %(default)s)")
    add("--text", type=Path, default=Path(__file__).with_name("perplexity.txt"), help="UTF-8, to learn from")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--steps", type=int, default=20, help="default: %(default)s")
    add("--batch", type=int, default=2, help="sequences in a step, over all processes (default: %(default)s)")
    add("--length", type=int, default=64, help="tokens in a sequence (default: %(default)s)")
    add("--learning-rate", type=float, default=2e-5, help="default: %(default)s")
    options = parser.parse_args(argv)
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    if options.steps < 1 or options.length < 2 or options.batch < 1 or options.batch % processes:
        parser.error(f"expected 1 or more steps, a length of 2 or more, and a batch that {processes} divides")
    try:
        text = options.text.read_text("utf-8-sig")
        tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text).input_ids)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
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
    for line in compare(model.to(options.device), batches.to(options.device), options.learning_rate):
        if processes == 1 or dist.get_rank() == 0:
            print(line, flush=True)
    if processes > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
