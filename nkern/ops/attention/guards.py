"""Refuses lengths and page numbers that are out of range, where the host can see them before anything is written."""

import numpy as np

from nkern.core.device import Words
from nkern.core.strides import ceil_div
from nkern.ir.attention import Paging
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ops import checks


def guard_pages(plan: Plan, paging: Paging, new: Operand, sequences: Operand | None, before: int | None) -> None:
    """For queries that see so many keys `before` their own; or, with None, for tokens that are to be appended."""
    if plan.device.name != "cpu":
        return
    op, sizes = plan.op, plan.value((*new.shape[:2], paging.pages, paging.page_size, paging.capacity))
    table_in, lengths_in = checks.on_host(plan, paging.table), checks.on_host(plan, paging.lengths)
    sequences_in = sequences and checks.on_host(plan, sequences)

    def guard(words: Words) -> None:
        count, tokens, pages, page_size, capacity = words[sizes]
        table, lengths = table_in(words), lengths_in(words)
        pairs = sequences_in(words)[:, 1:3].tolist() if sequences_in else zip([tokens] * count, range(count))
        for tokens, slot in pairs:
            if not tokens:
                continue
            length = lengths.item(slot)
            start, stop = (length, length + tokens) if before is None else (max(length - tokens - before, 0), length)
            if length < 0 or stop > capacity:
                room = f"room for {tokens} more in" if before is None and length >= 0 else "0 to"
                raise IndexError(f"{op}: lengths[{slot}] is {length}, expected {room} page_table's {capacity} tokens")
            _check_pages(op, table, slot, start // page_size, ceil_div(stop, page_size), pages)

    plan.guards.append(guard)


def _check_pages(op: str, table: np.ndarray, slot: int, start: int, stop: int, pages: int) -> None:
    for column, page in enumerate(table[slot, start:stop].tolist(), start):
        if not 0 <= page < pages:
            raise IndexError(f"{op}: page_table[{slot}, {column}] is {page}, expected 0 <= page < {pages}")
