"""The tables of a `Sequences` as tensors, which autograd can keep and a compiler can trace. Dynamo reads `beside`."""

import functools
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from nkern.arrays.adapters import is_traced
from nkern.core.dtypes import INT32
from nkern.errors import DTypeError, ShapeError
from nkern.ir.schema import Schema
from nkern.sequences import Sequences

_TABLES = {"recurrence": {"table": 4, "marks": 2}, "attention": {"sequences": 4}}
"""By an op's family: its arguments that a `Sequences` gives, and their columns."""
_passed = WeakIdKeyDictionary()
"""For a table on a GPU, all that its last check depended on. Reading it again would wait for the stream."""


def beside(seqs: Sequences, name: str, x: torch.Tensor, slots: tuple[int, ...]) -> torch.Tensor:
    """The attribute `name`, for an op that has so many `slots`, if it has any."""
    if torch.compiler.is_compiling() or is_traced(x):
        return torch.from_numpy(getattr(seqs, name)).to(x.device)
    if (name, x.device) not in seqs._tensors:
        seqs._tensors[name, x.device] = torch.tensor(getattr(seqs, name), device=x.device)
    seqs._note_use(*slots)
    return seqs._tensors[name, x.device]


def check_tables(op: Schema, given: tuple[Any, ...]) -> None:
    """Kernels take their addresses from the tables, and a custom op may be given any tensors in their place."""
    if op.family not in _TABLES:
        return
    arrays, columns = dict(zip(op.inputs, given)), _TABLES[op.family]
    tables = [arrays.get(name) for name in columns]
    if all(table is None for table in tables):
        return
    for (name, width), table in zip(columns.items(), tables):
        _check_form(f"{op.name}: {name}", table, width)
    holder = next((name for name in ("state", "page_table") if name in arrays), None)
    _check_contents(op, tables, given[0].shape[:1], holder, arrays[holder].shape if holder else ())


def _check_form(subject: str, table: torch.Tensor | None, width: int) -> None:
    if table is None:
        raise TypeError(f"{subject} is None, expected both the table and the marks of a Sequences, or neither")
    if table.dtype != torch.int32:
        raise DTypeError(f"{subject} is {str(table.dtype).removeprefix('torch.')}, expected int32")
    if table.shape[1:] != (width,) or not table.is_contiguous():
        found = f"shape {tuple(table.shape)} and strides {table.stride()}"
        raise ShapeError(f"{subject} has {found}, expected contiguous rows of {width}")


def _check_contents(op: Schema, tables: list[Any], rows: Any, holder: str | None, shape: Any) -> None:
    first, facts = tables[0], None
    if first.is_cuda and torch.cuda.is_current_stream_capturing():  # Nothing can be read then.
        return
    if first.is_cuda and not any(table.is_inference() for table in tables):  # Those keep no version.
        facts = [(table.data_ptr(), table._version) for table in tables], rows
        if (known := _passed.get(first)) and known[0] == facts and (not shape or shape[0] >= known[1]):
            return
    table, *marks = (table.cpu().numpy() for table in tables)
    seqs = _parsed(f"{op.name}: {next(iter(_TABLES[op.family]))}", table.tobytes())
    if holder and shape:
        seqs._check_slots(shape, op.name, holder)
    if rows:
        seqs._check_rows(rows[0], op.name, op.inputs[0])
    if marks and not np.array_equal(marks[0], seqs._marks):
        raise ValueError(f"{op.name}: marks do not match table, expected those of the same Sequences")
    if facts:
        _passed[first] = facts, seqs._sizes[2]


@functools.lru_cache(8)
def _parsed(subject: str, table: bytes) -> Sequences:
    starts, lengths, slots, _ = np.frombuffer(table, INT32).reshape(-1, 4).T
    try:
        seqs = Sequences(lengths, slots)
    except ValueError as error:
        raise ValueError(f"{subject} is not that of a {error}") from None
    if (wrong := np.flatnonzero(starts != seqs._table[:, 0])).size:
        row = wrong[0]
        raise ValueError(f"{subject} starts sequence {row} at row {starts[row]}, expected {seqs._table[row, 0]}")
    return seqs
