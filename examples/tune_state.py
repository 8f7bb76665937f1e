"""Tune the initial state of a small RWKV-7 on nkern's recurrences and on a plain torch loop, and print both curves.

    python examples/tune_state.py --output tuned.safetensors
    nkern generate tuned.safetensors --prompt "The "

The model reads bytes. Without --model it is a new one, which is first trained briefly on the text, partly in
capitals. Then the weights are frozen, and the state alone is tuned on one batch of passages in capitals.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

import nkern as nk

Weights = dict[str, Tensor]
"""By the names that RWKV's checkpoints have."""

BYTES = 256


def looped_shift(x: Tensor, mix: Tensor, state: Tensor) -> Tensor:
    return torch.lerp(torch.cat([state[:, None], x[:, :-1]], 1), x, mix)


def looped_time_mix(*arrays: Tensor, return_state: bool) -> tuple[Tensor, Tensor]:
    (*inputs, state), results = arrays, []
    for r, k, v, log_decay, a, b in zip(*(x[..., None].unbind(1) for x in inputs)):
        state = log_decay.exp() * state + b * (a.mT @ state) + k * v.mT
        results.append((r.mT @ state).squeeze(-2))
    return torch.stack(results, 1), state


PLAIN = SimpleNamespace(token_shift=looped_shift, time_mix_v7=looped_time_mix)


def logits_of(ops: Any, weights: Weights, tokens: Tensor) -> Tensor:
    """`ops` is nkern, or `PLAIN`."""

    def normed(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    x, first_v = normed(weights["emb.weight"][tokens], "blocks.0.ln0"), None
    for block in blocks_of(weights):
        att, ffn = (under(weights, f"{block}.{part}.") for part in ("att", "ffn"))
        y, first_v = time_mix(ops, att, normed(x, f"{block}.ln1"), first_v)
        x = x + y
        hidden = F.linear(shifted(ops, normed(x, f"{block}.ln2"), ffn["x_k"]), ffn["key.weight"])
        x = x + F.linear(hidden.relu().square(), ffn["value.weight"])
    return F.linear(normed(x, "ln_out"), weights["head.weight"])


def time_mix(ops: Any, att: Weights, x: Tensor, first_v: Tensor | None) -> tuple[Tensor, Tensor]:
    xr, xk, xv, xw, xa, xg = (shifted(ops, x, att[f"x_{letter}"]) for letter in "rkvwag")
    r, k, v = (F.linear(each, att[f"{name}.weight"]) for each, name in [(xr, "receptance"), (xk, "key"), (xv, "value")])
    log_decay = -0.606531 * torch.sigmoid(att["w0"] + (xw @ att["w1"]).tanh() @ att["w2"])
    rate, gate = torch.sigmoid(att["a0"] + xa @ att["a1"] @ att["a2"]), (xg @ att["g1"]).sigmoid() @ att["g2"]
    if first_v is None:
        first_v = v
    else:
        v = torch.lerp(v, first_v, torch.sigmoid(att["v0"] + xv @ att["v1"] @ att["v2"]))
    removed, k = k * att["k_k"], k * (1 + (rate - 1) * att["k_a"])
    r, k, v, log_decay, rate, removed = (
        each.unflatten(-1, att["r_k"].shape) for each in (r, k, v, log_decay, rate, removed)
    )
    removed = F.normalize(removed, dim=-1)
    # A checkpoint has its state as [value, key], and every sequence starts from it.
    state = att["time_state"].mT.expand(len(x), -1, -1, -1)
    y, _ = ops.time_mix_v7(r, k, v, log_decay, -removed, removed * rate, state, return_state=True)
    y = F.layer_norm(y, y.shape[-1:], eps=64e-5).flatten(-2) * att["ln_x.weight"] + att["ln_x.bias"]
    bonus = (r * k * att["r_k"]).sum(-1, keepdim=True) * v
    return F.linear((y + bonus.flatten(-2)) * gate, att["output.weight"]), first_v


def shifted(ops: Any, x: Tensor, share_of_previous: Tensor) -> Tensor:
    return ops.token_shift(x, 1 - share_of_previous.flatten(), x.new_zeros(len(x), x.shape[-1]))


def blocks_of(weights: Weights) -> list[str]:
    return [f"blocks.{layer}" for layer in range(sum(name.endswith(".att.r_k") for name in weights))]


def under(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}


def new_model(layers: int = 2, heads: int = 2, size: int = 64, rank: int = 16) -> Weights:
    width = heads * size
    matrices = {"emb.weight": (BYTES, width), "head.weight": (BYTES, width)}
    norms, vectors = ["blocks.0.ln0", "ln_out"], {}
    for layer in range(layers):
        att, ffn = f"blocks.{layer}.att.", f"blocks.{layer}.ffn."
        matrices |= {f"{att}{name}.weight": (width, width) for name in ("receptance", "key", "value", "output")}
        matrices |= {f"{att}{stem}1": (width, rank) for stem in "wavg"} | {
            f"{att}{stem}2": (rank, width) for stem in "wavg"
        }
        matrices |= {
            f"{att}r_k": (heads, size),
            f"{ffn}key.weight": (4 * width, width),
            f"{ffn}value.weight": (width, 4 * width),
        }
        vectors |= {f"{att}x_{letter}": (0, 1) for letter in "rkvwag"} | {f"{ffn}x_k": (0, 1), f"{att}w0": (-7, -1)}
        vectors |= {f"{att}a0": (-1, 1), f"{att}v0": (-1, 1), f"{att}k_k": (0.7, 1), f"{att}k_a": (0.9, 1)}
        norms += [f"blocks.{layer}.ln1", f"blocks.{layer}.ln2", f"{att}ln_x"]
    weights = {name: torch.randn(shape) / max(shape) ** 0.5 for name, shape in matrices.items()}
    weights |= {name: torch.empty(1, 1, width).uniform_(*ends) for name, ends in vectors.items()}
    return weights | {
        f"{norm}.{part}": torch.full((width,), fill)
        for norm in norms
        for part, fill in [("weight", 1.0), ("bias", 0.0)]
    }


def with_states(weights: Weights) -> Weights:
    """With zeros for the layers that have no tuned state."""
    heads, size = weights["blocks.0.att.r_k"].shape
    return {f"{block}.att.time_state": torch.zeros(heads, size, size) for block in blocks_of(weights)} | weights


def train(
    ops: Any, weights: Weights, names: list[str], batches: Tensor, learning_rate: float
) -> tuple[Weights, list[float]]:
    """The weights, of which only these have changed, and each batch's loss."""
    learned = {name: weights[name].clone().requires_grad_() for name in names}
    optimizer, losses = torch.optim.Adam(learned.values(), learning_rate), []
    for batch in batches:
        loss = F.cross_entropy(logits_of(ops, weights | learned, batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return weights | {name: x.detach() for name, x in learned.items()}, losses


def tune(weights: Weights, batches: Tensor, learning_rate: float, output: Path) -> Iterator[str]:
    """The lines of the report."""
    states = [name for name in weights if name.endswith("time_state")]
    (tuned, ours), (_, theirs) = (train(ops, weights, states, batches, learning_rate) for ops in (nk, PLAIN))
    yield "step         nkern     torch"
    for step, (loss, expected) in enumerate(zip(ours, theirs), 1):
        yield f"{step:<8} {loss:9.5f} {expected:9.5f}"
    save_file({name: x.contiguous() for name, x in tuned.items()}, output)
    yield f"saved {output}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", type=Path, help="a .safetensors file of an RWKV-7 whose tokens are bytes (default: a new one)")
    add("--text", type=Path, default=Path(__file__).with_name("perplexity.txt"), help="to learn from")
    add("--output", type=Path, default=Path("tuned.safetensors"), help="default: %(default)s")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--pretraining", type=int, default=150, help="steps for a new model's weights (default: %(default)s)")
    add("--steps", type=int, default=30, help="for the state (default: %(default)s)")
    add("--batch", type=int, default=8, help="sequences in a step (default: %(default)s)")
    add("--length", type=int, default=48, help="tokens in a sequence (default: %(default)s)")
    add("--learning-rate", type=float, default=0.1, help="for the state (default: %(default)s)")
    options = parser.parse_args(argv)
    if min(options.steps, options.batch, options.length) < 1 or options.pretraining < 0:
        parser.error("expected 1 or more steps, sequences and tokens")
    if not options.output.parent.is_dir():
        parser.error(f"{options.output.parent} is not a folder")
    torch.manual_seed(0)
    try:
        text, weights = options.text.read_bytes(), load_file(options.model) if options.model else new_model()
    except (OSError, SafetensorError) as error:
        sys.exit(f"tune_state: {error}")
    if len(text) <= options.length:
        parser.error(f"the text has {len(text)} bytes, expected more than {options.length}")
    if not blocks_of(weights) or len(weights["emb.weight"]) != BYTES:
        parser.error(f"{options.model} is not an RWKV-7 with {BYTES} tokens")

    def batches(steps: int, *texts: bytes) -> Tensor:
        windows = torch.cat([torch.tensor(list(each)).unfold(0, options.length + 1, 1) for each in texts])
        return windows[torch.randint(len(windows), (steps, options.batch))].to(options.device)

    names = list(weights)
    weights = {name: x.to(options.device, torch.float32) for name, x in with_states(weights).items()}
    if not options.model:
        weights, _ = train(nk, weights, names, batches(options.pretraining, text, text, text.upper()), 3e-3)
    passages = batches(1, text.upper()).expand(options.steps, -1, -1)
    for line in tune(weights, passages, options.learning_rate, options.output):
        print(line, flush=True)


if __name__ == "__main__":
    main()
