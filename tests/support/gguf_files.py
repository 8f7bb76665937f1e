"""Blocks and files as ggml writes them."""

import gguf

from nkern.bench.matmul import random_blocks

__all__ = ["ggml_type", "random_blocks", "write"]


def ggml_type(format):
    return gguf.GGMLQuantizationType[format.upper()]


def write(path, tensors, metadata=None, **options):
    """`tensors` has NumPy arrays, or (bytes, format) pairs. `options` are GGUFWriter's, which may split the file."""
    metadata = dict(metadata or {})
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, format = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=format and ggml_type(format))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
