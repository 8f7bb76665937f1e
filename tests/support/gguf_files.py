"""Blocks and files as ggml writes them."""

import gguf
import numpy as np

from nkern.ir.ggml import BLOCKS


def ggml_type(format):
    return gguf.GGMLQuantizationType[format.upper()]


def random_blocks(format, shape, seed=0):
    """Any bytes, but for the float16 fields, which are finite."""
    weights, size = gguf.GGML_QUANT_SIZES[ggml_type(format)]
    rng = np.random.default_rng(seed)
    blocks = rng.integers(256, size=(shape[0], shape[1] // weights, size), dtype=np.uint8)
    for field, start in BLOCKS[format].fields.values():
        if field.itemsize == 2:
            blocks[..., start : start + 2].view(np.float16)[...] = rng.normal(0, 0.002, (*blocks.shape[:2], 1))
    return blocks.reshape(shape[0], -1)


def write(path, tensors, metadata=None, **options):
    """`tensors` has NumPy arrays, or (bytes, format) pairs. `options` are GGUFWriter's, which may split the file."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, format = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=format and ggml_type(format))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
