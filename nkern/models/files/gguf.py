"""GGUF files, read a tensor at a time."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

import nkern as nk
from nkern.models.files.tensors import Source, Tensors
from nkern.ops import gguf_files

VOCABULARY = "gguf_vocabulary.json"
"""Among a source's text: the metadata under "tokenizer.", with that left out of its keys."""


def source_of(path: str) -> Source:
    stored, metadata = gguf_files.read(path, "load")
    text = {key.removeprefix("tokenizer."): value for key, value in metadata.items() if key.startswith("tokenizer.")}
    settings = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
    files = {VOCABULARY: json.dumps(text).encode()} if "ggml.tokens" in text else {}
    return Source(path, "gguf", settings, lambda: _Mapped(stored, path), files)


class _Mapped(Tensors):
    def __init__(self, stored: dict[str, gguf_files.Stored], path: str) -> None:
        self._stored, self._path = stored, path
        self.shapes = {name: tensor.shape for name, tensor in stored.items()}

    def __getitem__(self, name: str) -> Any:
        tensor = self._stored[name]
        if tensor.format or tensor.data.dtype.kind in "iu":
            kind = tensor.format or tensor.data.dtype
            raise ValueError(f"load: {name} in {self._path} is {kind}, expected float32, float16 or bfloat16")
        tensor.release()  # What earlier tensors have left resident.
        return tensor.data

    def is_quantized(self, name: str) -> bool:
        return self._stored[name].format is not None

    def runs(self, names: list[str]) -> list[list[str]]:
        return [list(run) for _, run in itertools.groupby(names, lambda name: self._stored[name].format)]

    def quantized(self, run: Sequence[str]) -> Any:
        first, *rest = (self._stored[name] for name in run)
        assert first.format is not None
        blocks = np.concatenate([each.data for each in (first, *rest)]) if rest else first.data
        matrix = nk.BlockMatrix(blocks, first.format)
        first.release()
        return matrix
