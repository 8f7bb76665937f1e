"""Prints the table in docs/quantized.md: what each format costs a model, and how fast the model then decodes.

    python scripts/format_table.py MODEL-F16.gguf q8_0 nf4 MODEL-Q4_K_M.gguf

The first model is dense. Each of the rest is a file of the same model, or a format to quantise the first to.
"""

import argparse
import math
import statistics
import time
from collections import Counter
from pathlib import Path

import numpy as np

import nkern as nk
from nkern import models, reference
from nkern.ops.quantize import QUANTIZERS

_TEXT = Path(__file__).parents[1] / "examples" / "perplexity.txt"
_DECODED, _LAPS = 32, 5


def contents(model: models.Model) -> tuple[float, str]:
    """Its bits a weight, and each format's share of the weights."""
    weights: Counter[str] = Counter()
    nbytes = 0
    for tensor in model._network.kept.tensors.values():
        size, format = math.prod(tensor.shape), getattr(tensor, "format", None)
        weights[format or tensor.dtype.name] += size
        nbytes += tensor.nbytes if format else size * tensor.dtype.itemsize
    shares = [(name, round(100 * size / weights.total())) for name, size in weights.most_common()]
    return 8 * nbytes / weights.total(), ", ".join(f"{share}% {name}" for name, share in shares if share)


def log_probabilities(model: models.Model, tokens: list[int]) -> np.ndarray:
    return reference.log_softmax(nk.to_numpy(model.forward([tokens[:-1]], all_logits=True)))


def decoding_rates(loaded: list[models.Model], token: int) -> list[float]:
    """Tokens a second. The models take turns, so that a drifting clock slows all alike."""

    def rate(model: models.Model) -> float:
        start = time.perf_counter()
        (text,) = model.generate([[token]], _DECODED)
        return len(text) / (time.perf_counter() - start)

    laps = [[rate(model) for model in loaded] for _ in range(1 + _LAPS)]
    return [statistics.median(rates) for rates in zip(*laps[1:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--text", type=Path, default=_TEXT, help="UTF-8, that fits in the model's context")
    options = parser.parse_args()
    dense = options.sources[0]
    tokens = models.load_tokenizer(dense).encode(options.text.read_text("utf-8"))

    loaded, rows, exact = [], [], None
    for source in options.sources:
        file, format = (dense, source) if source in QUANTIZERS else (source, None)
        loaded.append(model := models.load(file, device=options.device, quantize=format))
        found, (bits, formats) = log_probabilities(model, tokens), contents(model)
        exact = found if exact is None else exact
        perplexity = math.exp(-found[range(len(found)), tokens[1:]].mean())
        divergence = (np.exp(exact) * (exact - found)).sum(-1).mean()
        name = f'`quantize="{format}"`' if format else Path(source).stem.rpartition("-")[2]
        rows.append(f"| {name} | {formats} | {bits:.1f} | {perplexity:.2f} | {divergence:.3f} |")

    print(f"{len(tokens)} tokens\n\n| Model | Holds | Bits a weight | Perplexity | Divergence | Tokens/s |")
    print("|---|---|--:|--:|--:|--:|")
    for row, rate in zip(rows, decoding_rates(loaded, tokens[0])):
        print(f"{row} {rate:.0f} |")


if __name__ == "__main__":
    main()
