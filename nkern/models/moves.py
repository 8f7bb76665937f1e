"""Copies with no kernel where there is another way. Each kernel adds a second to a first start."""

import numpy as np

import nkern as nk
from nkern.core.dtypes import UINT8


def copy(source: nk.Array | np.ndarray, out: nk.Array) -> nk.Array:
    if out.device == nk.device_of(source) == "cpu" and source.dtype == out.dtype:
        np.copyto(np.asarray(out), np.asarray(source))
        return out
    return nk.copy(source, out=out)


def repeated(row: nk.Array, count: int) -> nk.Array:
    if row.device != "cpu":
        return nk.take(row[None], nk.zeros(count, dtype="int32", device=row.device))
    return copy(row, nk.empty((count, len(row)), dtype=row.dtype))


def upload(host: np.ndarray, out: nk.Array) -> None:
    """`out` is the start of an allocation, and has the dtype of `host`."""
    out._layout.device.upload(out._address, host.reshape(-1).view(UINT8))


def download(x: nk.Array, out: np.ndarray) -> None:
    """Both are contiguous."""
    x._layout.device.download(x._address, out.reshape(-1).view(UINT8))


def rows_of(x: nk.Array, rows: np.ndarray | None) -> nk.Array:
    """Those that are named, in increasing order; or with None, all."""
    if rows is None:
        return x
    if len(rows) > 1 and rows[-1] - rows[0] >= len(rows):
        return nk.take(x, rows)
    return x[rows[0] : rows[-1] + 1] if len(rows) else x[:0]
