"""Quantised matrices in safetensors files. docs/quantized.md describes the format."""

import contextlib
import errno
import json
import os
import stat
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nkern.arrays import transfer
from nkern.core import registry
from nkern.errors import DTypeError, kind_of
from nkern.ir.formats import QUANTIZED
from nkern.matrices import BlockMatrix, Int8Matrix, NF4Matrix, Quantized

__all__ = ["load_matrices", "save_matrices"]

_VERSION, _WITHOUT_CHECKSUM = "2", "1"
_VERSION_KEY, _INDEX_KEY, _CHECKSUM_KEY = "nkern.version", "nkern.matrices", "nkern.crc32"
_ESCAPES = "unicode_escape"  # The header is UTF-8, which cannot hold every Python string.


def save_matrices(path: str | os.PathLike[str], matrices: Mapping[str, Quantized]) -> None:
    """Write quantised matrices, from any devices, to one safetensors file.

    A file that is already there keeps its permissions, and stays whole if saving fails.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nk.save_matrices(f"{folder}/model.safetensors", {"head": nk.quantize_int8(np.eye(4))})
    ...     os.listdir(folder)
    ['model.safetensors']
    """
    path = os.fsdecode(path)
    if not isinstance(matrices, Mapping):
        raise TypeError(f"save_matrices: matrices is {kind_of(matrices)}, expected a dict of quantised matrices")
    index, tensors = {}, dict[str, np.ndarray]()
    for name, matrix in matrices.items():
        if not isinstance(name, str):
            raise TypeError(f"save_matrices: a name is {kind_of(name)}, expected a str")
        if not isinstance(matrix, Quantized):
            raise TypeError(f"save_matrices: {name!r} is {kind_of(matrix)}, expected a quantised matrix")
        key = name.encode(_ESCAPES).decode()
        index[key] = description(matrix)
        tensors |= tensors_of(key, matrix)
    listing = json.dumps(index)
    checksum = _checksum(tensors.values(), zlib.crc32(listing.encode()))
    metadata = {_VERSION_KEY: _VERSION, _INDEX_KEY: listing, _CHECKSUM_KEY: f"{checksum:08x}"}
    write_safely("save_matrices", path, tensors, metadata)


def write_safely(op: str, path: str, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """A safetensors file, which takes the place of any old one only when it is whole."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        with _replacing(path) as draft:
            save_file(tensors, draft, metadata)
    except SafetensorError as error:
        raise OSError(f"{op}: cannot write {path}: {error}") from None
    except OSError as error:  # It may name the draft, which the caller never saw.
        raise OSError(error.errno, error.strerror, path) from None


def load_matrices(path: str | os.PathLike[str], *, device: str = "cpu") -> dict[str, Quantized]:
    """The matrices that `save_matrices` wrote, by name and in their order, on `device`.

    A file that is truncated, damaged, inconsistent, of a newer version or not a matrix file at all is a `ValueError`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nk.save_matrices(f"{folder}/model.safetensors", {"head": nk.quantize_nf4(np.ones((4, 64)))})
    ...     nk.load_matrices(f"{folder}/model.safetensors")
    {'head': NF4Matrix(shape=(4, 64), nbytes=144, device='cpu')}
    """
    from safetensors import SafetensorError, safe_open

    path, device = os.fsdecode(path), registry.resolve(device).name
    open(path, "rb").close()  # Python's errors name the file and the cause, as the library's do not.
    try:
        with safe_open(path, "numpy") as file:
            metadata, unread, matrices = file.metadata() or {}, set(file.keys()), {}
            index = _index(metadata)
            checksum = zlib.crc32(metadata[_INDEX_KEY].encode())
            for key, entry in index.items():
                name, matrix = _name(key), _read(file, key, entry, unread)
                checksum, matrices[name] = _checksum(matrix._arrays, checksum), matrix.to(device)
            if unread:
                raise _Refusal(f"is inconsistent: the tensor {min(unread)!r} belongs to no matrix")
            if metadata[_VERSION_KEY] != _WITHOUT_CHECKSUM and metadata.get(_CHECKSUM_KEY) != f"{checksum:08x}":
                raise _Refusal(f"is damaged: its checksum is {checksum:08x}, expected {metadata.get(_CHECKSUM_KEY)}")
    except SafetensorError as error:
        raise ValueError(f"load_matrices: {path} is truncated or is not a safetensors file: {error}") from None
    except _Refusal as refusal:
        raise ValueError(f"load_matrices: {path} {refusal}") from None
    return matrices


class _Refusal(Exception):
    """What is wrong with a file, to follow its name."""


def _checksum(tensors: Iterable[np.ndarray], checksum: int) -> int:
    """A CRC-32, continued over these tensors' bytes."""
    for tensor in tensors:
        checksum = zlib.crc32(tensor.data, checksum)
    return checksum


def description(matrix: Quantized) -> dict[str, Any]:
    blocks = {"block_size": matrix._sizes[2]} if isinstance(matrix, NF4Matrix) else {}
    return {"format": matrix.format, "shape": list(matrix.shape), **blocks}


def tensors_of(key: str, matrix: Quantized) -> dict[str, np.ndarray]:
    parts = zip(matrix._format.parts, matrix._arrays)
    return {f"{key}.{part.name}": np.ascontiguousarray(transfer.to_numpy(array)) for part, array in parts}


def _index(metadata: dict[str, str]) -> dict[str, dict[str, Any]]:
    if _VERSION_KEY not in metadata:
        raise _Refusal(f"was not written by save_matrices: its metadata has no {_VERSION_KEY!r}")
    if (version := metadata[_VERSION_KEY]) not in (_VERSION, _WITHOUT_CHECKSUM):
        raise _Refusal(f"has format version {version}, expected at most {_VERSION}; a newer nkern may read it")
    try:
        index = json.loads(metadata[_INDEX_KEY])
    except (KeyError, ValueError, RecursionError):
        index = None
    if not (isinstance(index, dict) and all(isinstance(entry, dict) for entry in index.values())):
        raise _Refusal(f"is inconsistent: {_INDEX_KEY!r} in its metadata does not list matrices")
    return index


def _name(key: str) -> str:
    with contextlib.suppress(UnicodeError, DeprecationWarning):  # A bad escape warns, which a filter may raise.
        if (name := key.encode().decode(_ESCAPES)).encode(_ESCAPES).decode() == key:
            return name
    raise _Refusal(f"is inconsistent: the name {key!r} is not escaped as save_matrices does it")


def _read(file: Any, key: str, entry: dict[str, Any], unread: set[str]) -> Quantized:
    """One matrix, on the host. Its tensors leave `unread`."""

    def tensor(part: str) -> np.ndarray:
        name = f"{key}.{part}"
        if name not in unread:
            raise ValueError(f"{part} is missing")
        unread.remove(name)
        if (dtype := file.get_slice(name).get_dtype()) not in ("U8", "F16", "F32"):  # NumPy lacks some of the others.
            raise DTypeError(f"{part} is {dtype}, expected uint8, float16 or float32")
        return file.get_tensor(name)

    try:
        if not isinstance(format := entry.get("format"), str) or format not in QUANTIZED:
            raise ValueError(f"format is {format!r}, expected one of {', '.join(QUANTIZED)}")
        matrix = assembled(entry, [tensor(part.name) for part in QUANTIZED[format].parts])
        if description(matrix) != entry:
            raise ValueError(f"it is listed as {entry}, but its tensors are those of {description(matrix)}")
    except (ValueError, DTypeError) as error:
        raise _Refusal(f"is inconsistent in matrix {key!r}: {error}") from None
    return matrix


def assembled(entry: dict[str, Any], parts: list[Any]) -> Quantized:
    """The matrix with this description, from its arrays in the order of its format's parts."""
    if entry["format"] == "nf4":
        return NF4Matrix(*parts, *map(entry.get, ("shape", "block_size")))
    return Int8Matrix(*parts) if entry["format"] == "int8" else BlockMatrix._of(entry["format"], parts)


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[Path]:
    """Where to write a draft that then takes the place of the file that `path` leads to, in one step."""
    destination = Path(os.path.realpath(path))
    old = _status_if_writable(destination)
    with tempfile.TemporaryDirectory(prefix=".nkern-", dir=destination.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch()  # Shows what the umask gives a new file. The library would make it private.
        mode = stat.S_IMODE((old or draft.stat()).st_mode)
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if old and hasattr(os, "chown"):
            for owner, group in [(-1, old.st_gid), (old.st_uid, -1)]:  # Only root may give a file away.
                with contextlib.suppress(OSError):
                    os.chown(draft, owner, group)
        draft.chmod(mode)
        draft.replace(destination)


def _status_if_writable(path: Path) -> os.stat_result | None:
    """None if there is no file. A rename would succeed even over a read-only one, or over a device."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL, "Not a regular file")
    if not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return status
