"""What attention's launches share: a batch as its shaders see it, and how it is cut to fit in bindings and in time.

A page's place depends on data, so a pool cannot be cut. Other arrays are cut between the entries of a dense batch. If
one entry is still too large, each group of heads in turn goes by way of contiguous copies.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from nkern.core import symbolic
from nkern.core.strides import ceil_div
from nkern.errors import DeviceError
from nkern.ir.attention import Paging, Scores
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.wgsl.launch.bindings import span
from nkern.wgsl.launch.factors import intervals
from nkern.wgsl.params.steps import Step
from nkern.wgsl.runtime.gpu import WebGpu

SIDE = 64
"""Of a tile."""
TERMS = 32
"""Channels that a shader takes in one turn."""
_MOST_TURNS = 65_000  # Mesa 22's software driver silently leaves a thread's loops after 65535 turns in all.
_WEIGHED = {"y": "v", "d_q": "k", "d_k": "q", "d_v": "grad"}


@dataclass(frozen=True)
class Batch:
    arrays: Operands
    """Of (entries, tokens, heads, channels). The first is like q, and "k" and "v" may be pages."""
    sequences: Operand | None
    paging: Paging | None = None
    scores: Scores | None = None

    @classmethod
    def scored(cls, arrays: Operands, sequences: Operand | None, paging: Paging | None, scores: Scores) -> "Batch":
        mask, shift = (x and x.permuted([0, 2, 1, 3]) for x in (scores.mask, scores.shift))
        return cls(arrays | {"mask": mask, "shift": shift and shift.sliced(3, 0, 1)}, sequences, paging, scores)

    def __getitem__(self, name: str) -> Operand:
        found = self.arrays[name]
        assert found
        return found

    @property
    def numbers(self) -> dict[str, Any]:
        entries, queries, heads, _ = self[next(iter(self.arrays))].shape
        _, keys, kv_heads, size = self["k"].shape
        count = self.sequences.shape[0] if self.sequences else entries
        numbers: dict[str, Any] = {"count": count, "queries": queries, "keys": keys}
        numbers |= {"kv_heads": kv_heads, "group": heads // kv_heads, "size": size, "value_size": self["v"].shape[3]}
        if paging := self.paging:
            numbers |= {"pages": paging.pages, "page_size": paging.page_size, "columns": paging.table.shape[1]}
        if scores := self.scores:
            softcap, reciprocal = (0.0, 0.0) if scores.softcap is None else (scores.softcap, 1 / scores.softcap)
            numbers |= {"before": scores.before, "after": scores.after, "scale": scores.scale}
            numbers |= {"softcap": softcap, "over_softcap": reciprocal}
        return numbers

    @property
    def turns(self) -> tuple[int, int]:
        """For the channels of k, and of v."""
        return ceil_div(self["k"].shape[3], TERMS), ceil_div(self["v"].shape[3], TERMS)

    @property
    def most_keys(self) -> int:
        return self.paging.capacity if self.paging else self["k"].shape[1]

    def operands(self, names: str) -> Operands:
        """Those that are read an element at a time are given rows of one."""
        indices: Operands = {
            "sequences": self.sequences,
            "table": self.paging.table if self.paging else None,
            "lengths": self.paging.lengths.unsqueezed() if self.paging else None,
            "mask": (mask := self.arrays.get("mask")) and mask.stepping(3),
        }
        found = self.arrays | {name: x and x.unsqueezed() for name, x in indices.items()}
        return {name: found[name] for name in names.split()}

    def step(self, template: str, inputs: Operands, outputs: Operands, groups: int, **constants: Any) -> Step:
        constants = dict(zip(("turns", "value_turns"), self.turns)) | constants
        absent: Operands = {name: None for name in ("sequences", "table", "lengths") if name not in inputs | outputs}
        return Step(template, constants, (1, 1), inputs | absent, outputs, self.numbers, groups, short_quads=False)


def pieces(plan: Plan[WebGpu], batch: Batch, written: str) -> Iterator[Batch]:
    """Batches whose operands each fit in a binding. The caller adds a piece's launches before it asks for the next."""
    most, pools = plan.device.max_binding_size, ("k", "v") if batch.paging else ()
    for name, whole in batch.operands(f"{' '.join(pools)} sequences table lengths").items():
        _check_size(plan, whole, f"{name}_pages" if name in pools else name)
    cut = {name: x for name, x in batch.arrays.items() if x and name not in pools}
    entries = count = next(iter(cut.values())).shape[0]
    while count > 1 and any(span(x.sliced(0, 0, count)) > most for x in cut.values()):
        count = ceil_div(count, 2)
    for first, stop in intervals(0, entries, count):
        piece = replace(batch, arrays=batch.arrays | {name: x.sliced(0, first, stop) for name, x in cut.items()})
        if batch.paging and not batch.sequences:
            table, lengths = (x.sliced(0, first, stop) for x in (batch.paging.table, batch.paging.lengths))
            piece = replace(piece, paging=replace(batch.paging, table=table, lengths=lengths))
        large = [name for name in cut if span(piece[name]) > most]
        yield from _by_group(plan, piece, large, written.split()) if large else [piece]


def _by_group(plan: Plan[WebGpu], batch: Batch, large: list[str], written: list[str]) -> Iterator[Batch]:
    def part(x: Operand, head: int) -> Operand:
        return x.sliced(2, head * (x.shape[2] // kv_heads), (head + 1) * (x.shape[2] // kv_heads))

    kv_heads = batch["k"].shape[2]
    copied = [name for name in large if span(part(batch[name], 0)) > plan.device.max_binding_size]
    stand_ins = {name: plan.scratch(part(batch[name], 0).shape, batch[name].dtype) for name in copied}
    for name, stand_in in stand_ins.items():
        _check_size(plan, stand_in, f"one sequence's {name} for one group of heads")
    for head in range(kv_heads):
        parts = {name: part(x, head) for name, x in batch.arrays.items() if x}
        for name in stand_ins.keys() - written:
            plan.copy(parts[name], stand_ins[name])
        yield replace(batch, arrays=batch.arrays | parts | stand_ins)
        for name in stand_ins.keys() & written:
            plan.copy(stand_ins[name], parts[name])


def _check_size(plan: Plan[WebGpu], x: Operand | None, subject: str) -> None:
    if x and span(x) > (most := plan.device.max_binding_size):
        raise DeviceError(
            f"{plan.op}: {subject} spans {span(x)} bytes, expected at most the {most} of a webgpu binding"
        )


def check_turns(plan: Plan[WebGpu], columns: int, turns_a_tile: int) -> None:
    if plan.device.is_software and columns > (most := _MOST_TURNS // turns_a_tile * SIDE):
        raise DeviceError(f"{plan.op}: a row may meet {columns} others, expected at most {most} on a software adapter")


def in_time(plan: Plan[WebGpu], step: Step, *work: int) -> Iterator[Step]:
    """`step` as dispatches that each have a range of its workgroups. `work` is as for `_cuts`."""
    cuts = symbolic.apply(_cuts, step.workgroups, plan.device.tuning.most_work, *work)
    for number in range(symbolic.apply(len, cuts)):
        first, count, effort = (cuts[number][field] for field in range(3))
        yield replace(step, numbers=step.numbers | {"first_group": first}, workgroups=count, work=effort)


def _cuts(groups: int, most: int, cap: int, start: int = 0, fall: int = 0, run: int = 1) -> tuple[tuple[int, ...], ...]:
    """Each dispatch's first workgroup, their number and their work.

    That of one is at most `cap`; and, with a `fall`, at most `start` less that for each `run` of workgroups before it.
    """
    cuts, first = [], 0
    while first < groups:
        each = max(min(cap, start - first // run * fall) if fall else cap, 1)
        count = min(max(most // each, 1), groups - first)
        cuts.append((first, count, count * each))
        first += count
    return tuple(cuts)


def tiled(plan: Plan[WebGpu], batch: Batch, result: str, inputs: str, few_rows: int = 0) -> Iterator[Step]:
    """The steps for one result, leaving out the sequences of `few_rows` or fewer."""
    numbers, (turns, value_turns), by_key = batch.numbers, batch.turns, result in ("d_k", "d_v")
    count, group, rows = numbers["count"], numbers["group"], numbers["queries"] * numbers["group"]
    height, columns, unit = (numbers["keys"], rows, group) if by_key else (rows, batch.most_keys, 1)
    tiles = height // SIDE + count if batch.sequences else ceil_div(height, SIDE)
    run = numbers["kv_heads"] * (1 if batch.sequences else count)
    columns = symbolic.apply(min, columns, (numbers["before"] + numbers["after"] + SIDE) * unit)
    slabs = ceil_div(batch[result].shape[3], SIDE)
    stages = turns + 2 * slabs + value_turns * (result in ("d_q", "d_k"))
    check_turns(plan, columns, 8 * stages)

    outputs = batch.operands("y lse" if result == "y" else result)
    operands = batch.operands(f"{inputs} mask shift sequences table lengths"), outputs
    step = batch.step("attention", *operands, tiles * run, result=result, weighed=_WEIGHED[result], slabs=slabs)
    step = replace(step, numbers=numbers | {"tiles": tiles, "few_rows": few_rows})
    a_column, is_triangle = SIDE * TERMS * stages, numbers["after"] == 0 and not batch.sequences
    fall = (SIDE * group if by_key else SIDE // group) * is_triangle
    return in_time(
        plan, step, (columns + SIDE) * a_column, (batch.most_keys + SIDE) * unit * a_column, fall * a_column, run
    )
