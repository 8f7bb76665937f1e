"""Whole RWKV language models, versions 4 to 7, on any device. Start with `load`."""

import os
from dataclasses import replace

from nkern.core.dtypes import DTypeLike
from nkern.models.files import sources
from nkern.models.rwkv.model import Model, built
from nkern.models.state import State

__all__ = ["Model", "State", "load"]


def load(
    path: str | os.PathLike[str],
    *,
    device: str = "cpu",
    dtype: DTypeLike = None,
    quantize: str | None = None,
    group_norm_eps: float | None = None,
) -> Model:
    """An RWKV 4, 5, 6 or 7 model, from BlinkDL's tensors in a .safetensors or .pth file, or from web-rwkv's .st.

    It is `nkern.models.load` with `group_norm_eps`, which is by default 64e-5, or what `save` stored. A .pth file needs
    PyTorch, and no code in it is run.
    """
    source = sources.of_file(os.fspath(path))
    if source.kind != "rwkv":
        raise ValueError(f"load: {source.name} is not RWKV, expected an RWKV checkpoint; nkern.models.load may read it")
    if group_norm_eps is not None:
        source = replace(source, settings={"group_norm_eps": group_norm_eps})
    return built(source, device, dtype, quantize)
