"""`load` and `load_tokenizer`."""

import os
from pathlib import Path

from nkern.core.dtypes import DTypeLike
from nkern.models import weights
from nkern.models.files import sources
from nkern.models.files.tensors import Source
from nkern.models.model import Model
from nkern.models.rwkv import model as rwkv
from nkern.models.text import tokenizer
from nkern.models.transformer import model as transformer


def load(
    source: str | os.PathLike[str], *, device: str = "cpu", dtype: DTypeLike = None, quantize: str | None = None
) -> Model:
    """A Llama, Mistral, Qwen 2 or 3, Gemma 3 or RWKV model.

    `source` is a folder of transformers, a .gguf file, an RWKV checkpoint or a file from `Model.save`; or on Hugging
    Face, "OWNER/REPOSITORY" or "OWNER/REPOSITORY/FILE". No code in it is run, and a setting or a tensor that nkern
    would not use is a `ValueError`. `dtype` is that of the matrices: float32, float16 or bfloat16, and by default the
    file's. `quantize` is a format of `nkern.quantize`. On a terminal, a bar shows the progress.
    """
    weights.checked_options(device, dtype, quantize)
    return built(sources.named(source), device, dtype, quantize)


def load_tokenizer(source: str | os.PathLike[str]) -> tokenizer.Tokenizer:
    """The tokenizer of what `load` takes, without its weights; or a tokenizer.json, or an RWKV World vocabulary."""
    place = sources.located(source)
    if isinstance(place, Path) and not sources.holds_a_model(place):
        return tokenizer.of_vocabulary(place)
    return tokenizer.of_source(sources.at(place, for_text=True))


def built(source: Source, device: str, dtype: DTypeLike, quantize: str | None) -> Model:
    return (rwkv if source.kind == "rwkv" else transformer).built(source, device, dtype, quantize)
