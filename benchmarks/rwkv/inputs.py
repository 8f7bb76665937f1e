"""Seeded weights and inputs. They are made on the device, and are the same in every process."""

import dataclasses
import functools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

import nkern as nk
from nkern.rwkv.config import Config

HEAD_SIZE = 64
_TABLE_ROWS = 509
_BRANCH_GAIN = 0.3  # Of what a layer adds to the stream. With much more, a random model amplifies its rounding.
_RANGES = {"x_": (0, 1), "w0": (-5, 1), "k_": (0.7, 1.1), "r_k": (-0.1, 0.1), "weight": (0.8, 1.2), "": (-0.2, 0.2)}


def _size(layers: int, width: int, *ranks: int, vocabulary: int = 65536) -> Config:
    return Config(7, layers, vocabulary, width, width, 4 * width, width // HEAD_SIZE, dict(zip("vwag", ranks)))


SIZES = {
    "tiny": _size(2, 128, 32, 32, 32, 64, vocabulary=1024),
    "0.1B": _size(12, 768, 32, 64, 64, 128),
    "0.4B": _size(24, 1024, 32, 64, 64, 128),
    "1.5B": _size(24, 2048, 64, 96, 96, 256),
    "3B": _size(32, 2560, 64, 96, 96, 320),
    "7B": _size(32, 4096, 96, 128, 128, 480),
}


class Case(NamedTuple):
    op: str
    device: str
    size: str
    dtype: str
    quantize: str | None = None
    sequences: int = 1
    tokens: int = 1
    """Of each sequence."""
    temperature: float = 0.0
    layers: int | None = None
    vocabulary: int | None = None
    """Where they are fewer than the size's."""

    @property
    def label(self) -> str:
        return f"{self.op} {self.size} {self.quantize or self.dtype} {self.sequences}x{self.tokens}"

    @property
    def config(self) -> Config:
        full = SIZES[self.size]
        return dataclasses.replace(
            full, layers=self.layers or full.layers, vocabulary=self.vocabulary or full.vocabulary
        )

    @property
    def timed_tokens(self) -> int:
        """Decoding is timed by the step."""
        return self.sequences * (1 if self.op == "decode" else self.tokens)

    def prompt(self, length: int) -> list[int]:
        return np.random.default_rng(0).integers(self.config.vocabulary, size=length).tolist()


class Outcome(NamedTuple):
    seconds: float
    result: Any
    note: str = ""


CHECKED_TOKENS = 4
"""Decoding is checked by the logits after this many given tokens, fed one at a time."""


class Checkpoint(Mapping[str, Any]):
    """Makes each tensor when it is asked for."""

    def __init__(self, config: Config, device: str, dtype: str) -> None:
        self.shapes, self._device, self._dtype = config.shapes(), device, dtype

    def __getitem__(self, name: str) -> Any:
        shape, rng, last = self.shapes[name], np.random.default_rng(zlib.crc32(name.encode())), name.split(".")[-1]
        if len(shape) != 2 or last == "r_k":
            bounds = next(bounds for start, bounds in _RANGES.items() if last.startswith(start))
            return nk.asarray(rng.uniform(*bounds, shape).astype(self._dtype))
        rows, columns = shape
        gain = _BRANCH_GAIN if name.endswith(("output.weight", "ffn.value.weight")) else 1
        scale = gain * (2 * (columns if last == "weight" else rows)) ** -0.5
        table = _table(columns, self._device, self._dtype)
        first, second = (nk.take(table, rng.integers(_TABLE_ROWS, size=rows)) for _ in range(2))
        return nk.blend(first, second, scale, scale, out=first)

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


@functools.cache
def _table(columns: int, device: str, dtype: str) -> nk.Array:
    noise = np.random.default_rng(columns).standard_normal((_TABLE_ROWS, columns), np.float32)
    return nk.asarray(noise.astype(dtype), device=device)


def scan_inputs(case: Case) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Tables of (rows, H, N) with a model's statistics, and each token's row. `w` is `log(-log_decay)`."""
    rng, shape = np.random.default_rng(0), (_TABLE_ROWS, case.config.heads, HEAD_SIZE)
    r, k, v, unit = rng.standard_normal((4, *shape), np.float32)
    unit /= np.sqrt(np.square(unit).sum(-1, keepdims=True))
    tables = {"r": r, "k": k, "v": v, "w": rng.uniform(-6, -0.5, shape), "a": -unit, "b": unit * rng.random(shape)}
    rows = rng.integers(_TABLE_ROWS, size=(case.sequences, case.tokens))
    return {name: table.astype(case.dtype) for name, table in tables.items()}, rows
