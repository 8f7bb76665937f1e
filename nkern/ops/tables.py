"""The tables of a `Sequences`, as the kind of array that a call takes. Dynamo reads this."""

from typing import Any

from nkern.arrays import adapters
from nkern.core.strides import Shape
from nkern.errors import kind_of
from nkern.sequences import Sequences


def tables_of(
    seqs: Sequences | None, op: str, arrays: tuple[Any, ...], name: str, slot_axes: int | None, count: int = 2
) -> tuple[Any, ...]:
    """The first `count` of the table and the marks of a `VarlenBatch`, beside the last of the arrays, which is `name`.

    If that has `slot_axes` axes, it must have an entry for each slot. With other axes it is left for the planner to
    refuse, which can say what shape it should have.
    """
    last = arrays[-1]
    if seqs is None or last is None:
        return (None,) * count
    if not isinstance(seqs, Sequences):
        raise TypeError(f"{op}: seqs is {kind_of(seqs)}, expected an nkern.Sequences")
    in_torch = adapters.is_tensor(last) and any(map(adapters.is_watched, arrays))
    is_traced = in_torch or any(map(adapters.is_jax_tracer, arrays))
    layout = None if is_traced else adapters.layout_of(last, f"{op}: {name}")
    shape: Shape = getattr(layout or last, "shape", ())
    slots = shape[:1] if len(shape) == slot_axes else ()
    if slots:
        seqs._check_slots(shape, op, name)
    if layout:
        return seqs._tables_on(layout.device, *slots)[:count]
    if not in_torch:
        return (seqs._table, seqs._marks)[:count]
    from nkern.interop.torch.sequences import beside

    return tuple(beside(seqs, attribute, last, slots) for attribute in ("_table", "_marks")[:count])
