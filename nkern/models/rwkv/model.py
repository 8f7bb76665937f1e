"""From a source to an RWKV model."""

from nkern.core.dtypes import DTypeLike
from nkern.models import checks, model, weights
from nkern.models.files.checkpoints import Checkpoint
from nkern.models.files.tensors import Source
from nkern.models.rwkv import web_rwkv
from nkern.models.rwkv.config import config_of
from nkern.models.rwkv.memory import Memory
from nkern.models.rwkv.network import Network


class Model(model.Model):
    """An RWKV language model on one device, with its `version`. `load` makes one."""

    def __init__(self, source: Source, network: Network) -> None:
        super().__init__(source, network, Memory, built)
        self.version: int = network.config.version


def built(source: Source, device: str, dtype: DTypeLike, quantize: str | None) -> Model:
    device, dtype = weights.checked_options(device, dtype, quantize)
    eps = checks.number("load: group_norm_eps", source.settings.get("group_norm_eps", 64e-5))
    tensors, name = source.open(), source.name
    if isinstance(tensors, Checkpoint) and web_rwkv.is_converted(tensors):
        tensors, name = web_rwkv.Restored(tensors), f"{name}, with web-rwkv's conversion undone,"
    config = config_of(tensors.shapes, name)
    if dtype is None:
        stored = source.dtype or tensors["blocks.0.att.key.weight"].dtype
        dtype = weights.matrix_dtype(stored, f"load: the dtype of {name}")
    with weights.reading(tensors, config.shapes(), device, dtype, quantize) as found:
        return Model(source, Network(found, config, eps))
