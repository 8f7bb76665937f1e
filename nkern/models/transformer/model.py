"""From a source to a transformer."""

import re
from collections.abc import Mapping

from nkern.core.dtypes import BFLOAT16, FLOAT16, DTypeLike
from nkern.core.strides import Shape
from nkern.models import weights
from nkern.models.files.tensors import Source
from nkern.models.model import Model
from nkern.models.transformer import dialects
from nkern.models.transformer.memory import Memory
from nkern.models.transformer.network import Network


def built(source: Source, device: str, dtype: DTypeLike, quantize: str | None) -> Model:
    device, dtype = weights.checked_options(device, dtype, quantize)
    reading = (dialects.of_gguf if source.kind == "gguf" else dialects.of_transformers)(source)
    tensors = source.open()
    config, stored, ignored = reading(tensors.shapes)
    shapes = config.shapes()
    found = {name: shape for name, shape in tensors.shapes.items() if not (ignored and re.fullmatch(ignored, name))}
    _check(found, {stored(name): shape for name, shape in shapes.items()}, source.name, config.family.name)
    if dtype is None:
        name = stored("model.layers.0.mlp.up_proj.weight")
        usual = BFLOAT16 if config.family.outgrows_float16 else FLOAT16
        own = source.dtype or (usual if tensors.is_quantized(name) else tensors[name].dtype)
        dtype = weights.matrix_dtype(own, f"load: the dtype of {source.name}")
    with weights.reading(tensors, shapes, device, dtype, quantize, stored) as read:
        return Model(source, Network(read, config), Memory, built)


def _check(found: Mapping[str, Shape], expected: Mapping[str, Shape], source: str, family: str) -> None:
    for name, shape in expected.items():
        if name not in found:
            raise ValueError(f"load: {source} lacks the tensor {name}, which {family} needs")
        if found[name] != shape:
            raise ValueError(f"load: {source} has {name} of shape {found[name]}, expected {shape} by its settings")
    if extra := [name for name in found if name not in expected]:
        more = f" and {len(extra) - 1} more" if extra[1:] else ""
        raise ValueError(
            f"load: {source} has the tensor {extra[0]}{more}, which {family} with its settings does not use, "
            "so it would run as another model"
        )
