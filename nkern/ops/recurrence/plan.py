"""The planners of `nkern.ops.recurrence`. A dense batch has no `table` and no `marks`."""

import contextlib
from collections.abc import Iterator
from typing import Literal

from nkern.core.strides import Shape
from nkern.errors import ShapeError
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.reduce import clear, reduce_columns
from nkern.ir.scan import LARGEST_HEAD, ShiftBwdTask, ShiftTask, TimeMixBwdTask, TimeMixTask, VarlenBatch
from nkern.ir.task import MapTask
from nkern.ops import checks

Maybe = Operand | None
StateUse = Literal["read", "updated", "returned"]
"""What a forward op does with its state. One that is returned is a second result."""

_KERNELS = {4: 4, 5: 6, 6: 6, 7: 7}


def shift(use: StateUse, plan: Plan, *, x: Operand, mix: Operand, state: Operand, table: Maybe, marks: Maybe) -> None:
    batch = _checked_shift(plan, x, mix, state, table, marks, use == "updated")
    y = checks.result_like(plan, x, in_place=False)
    state = _successor(plan, state, state) if use == "returned" else state
    _shift(batch, x, state, mix.broadcast((1, *x.shape)), y.broadcast((1, *x.shape)), use != "read")


def shift_bwd(
    plan: Plan, *, grad: Operand, x: Operand, mix: Operand, state: Operand, grad_state: Maybe, table: Maybe,
    marks: Maybe,
) -> None:  # fmt: skip
    batch = _checked_shift(plan, x, mix, state, table, marks, False)
    _check_incoming(plan, x, grad, state, grad_state)
    with _gradients(batch, x.shape, {"x": x, "mix": mix}) as found:
        d_state = _successor(plan, state, grad_state)
        if x.size:
            inputs = {operand.name: batch.read(operand.broadcast(x.shape)) for operand in (grad, x, mix)}
            d_state, state = plan.with_contiguous_rows(d_state, updated=True), plan.with_contiguous_rows(state)
            outputs = {"d_x": found["x"], "d_mix": found["mix"], "d_state": d_state}
            plan.add(ShiftBwdTask(batch.varlen, inputs | {"state": state}, outputs))


def shifts(plan: Plan, *, x: Operand, mixes: Operand, state: Operand, table: Maybe, marks: Maybe) -> None:
    checks.floats(plan, x, mixes)
    batch, shape = _Batch(plan, x, "C", table, marks), (*mixes.shape[:1], *x.shape)
    if mixes.shape != shape:
        checks.has_shape(plan, mixes, (shape[0], shape[-1]), f"or {shape}")
        mixes = mixes.view(shape, (mixes.strides[0], *[0] * batch.axes, mixes.strides[1]))
    batch.check_state(state, x.shape[-1:], True)
    _shift(batch, x, state, mixes, plan.result(shape, x.dtype, (x.dtype,)), True)


def channel_mix(plan: Plan, *, r: Operand, v: Operand, x: Operand, state: Operand, table: Maybe, marks: Maybe) -> None:
    checks.floats(plan, r, x)
    checks.same_dtype(plan, r, v)
    batch = _Batch(plan, r, "C", table, marks)
    checks.same_shape(plan, r, v, x)
    batch.check_state(state, x.shape[-1:], True)
    y = checks.result_like(plan, r)
    _shift(batch, x, state, None, None, True)
    plan.map(MapTask("activation.gate", r.shape, {"a": r, "b": v}, {"y": y}, activations=("sigmoid",)))


def time_mix(
    version: int, use: StateUse, plan: Plan, *, state: Operand, table: Maybe, marks: Maybe, **inputs: Operand
) -> None:
    batch = _checked_time_mix(version, plan, inputs, state, table, marks, use == "updated")
    y = checks.result_like(plan, inputs["r"], in_place=False)
    state = _successor(plan, state, state) if use == "returned" else state
    if y.size:
        by_token = {name: batch.read(operand.broadcast(y.shape)) for name, operand in inputs.items()}
        state = plan.with_contiguous_rows(state, updated=True)
        plan.add(TimeMixTask(_KERNELS[version], batch.varlen, by_token, state, batch.written(y)))


def time_mix_bwd(
    version: int, plan: Plan, *, grad: Operand, state: Operand, table: Maybe, marks: Maybe, grad_state: Maybe = None,
    **inputs: Operand,
) -> None:  # fmt: skip
    batch = _checked_time_mix(version, plan, inputs, state, table, marks, False)
    _check_incoming(plan, inputs["r"], grad, state, grad_state)
    with _gradients(batch, grad.shape, inputs) as found:
        if version == 4:
            plan.no_result("version 4's state has no gradient")
        d_state = None if version == 4 else _successor(plan, state, grad_state)
        if grad.size:
            by_token = {name: batch.read(operand.broadcast(grad.shape)) for name, operand in inputs.items()}
            grad, state = batch.read(grad), plan.with_contiguous_rows(state)
            d_state = d_state and plan.with_contiguous_rows(d_state, updated=True)
            plan.add(TimeMixBwdTask(_KERNELS[version], batch.varlen, grad, by_token, state, found, d_state))


def keep(plan: Plan, *, new_state: Operand, state: Operand, **inputs: Operand) -> None:
    """Under autograd, the update in place. It refuses a state that overlaps the `inputs`, as the op itself would."""
    checks.same_shape(plan, state, new_state)
    plan.check_updated(state)
    plan.copy(new_state, state)


def _checked_shift(
    plan: Plan, x: Operand, mix: Operand, state: Operand, table: Maybe, marks: Maybe, update: bool
) -> "_Batch":
    checks.floats(plan, x, mix)
    batch = _Batch(plan, x, "C", table, marks)
    if mix.shape != x.shape:
        checks.has_shape(plan, mix, x.shape[-1:], f"or the shape of x, {x.shape}")
    batch.check_state(state, x.shape[-1:], update)
    return batch


def _checked_time_mix(
    version: int, plan: Plan, inputs: dict[str, Operand], state: Operand, table: Maybe, marks: Maybe, update: bool
) -> "_Batch":
    r = inputs["r"]
    checks.floats(plan, *inputs.values())
    batch = _Batch(plan, r, "C" if version == 4 else "H, N", table, marks)
    channels = r.shape[batch.axes :]
    if version > 4 and channels[1] > LARGEST_HEAD:
        raise checks.misshapen(plan, r, f"heads of at most {LARGEST_HEAD}")
    for name, operand in inputs.items():
        constant = name == "first" or (name == "log_decay" and version < 6)
        checks.has_shape(plan, operand, channels if constant else r.shape, f"for r of shape {r.shape}")
        if name not in ("first", "log_decay"):
            checks.same_dtype(plan, r, operand)
    batch.check_state(state, (3, *channels) if version == 4 else (*channels, channels[1]), update)
    return batch


def _check_incoming(plan: Plan, x: Operand, grad: Operand, state: Operand, grad_state: Maybe) -> None:
    checks.floats(plan, x, grad)
    checks.same_shape(plan, x, grad)
    if grad_state:
        checks.same_dtype(plan, state, grad_state)
        checks.same_shape(plan, state, grad_state)


def _successor(plan: Plan, state: Operand, start: Maybe) -> Operand:
    """The next result, which is like `state`, and holds `start` or zeros for a task to update."""
    result = plan.result(state.shape, state.dtype, (state.dtype,), in_place=start or False)
    if start:
        plan.copy(start, result)
    else:
        clear(plan, result)
    return result


@contextlib.contextmanager
def _gradients(batch: "_Batch", shape: Shape, inputs: dict[str, Operand]) -> Iterator[dict[str, Operand]]:
    """The next results, as a row for each token. Those of an input that all tokens share are then added up."""
    plan = batch.plan
    results = {name: checks.result_like(plan, x, in_place=False) for name, x in inputs.items()}
    shared = [name for name, result in results.items() if len(result.shape) < len(shape)]
    terms = {name: plan.scratch((batch.varlen.tokens, *results[name].shape), plan.arithmetic) for name in shared}
    yield {name: terms.get(name) or batch.written(result) for name, result in results.items()} if all(shape) else {}
    for name in shared:
        reduce_columns(plan, terms[name], results[name])


def _shift(batch: "_Batch", x: Operand, state: Operand, mix: Maybe, y: Maybe, update: bool) -> None:
    if x.size and (y is None or y.size):
        x, state = batch.read(x), batch.plan.with_contiguous_rows(state, updated=update)
        batch.plan.add(ShiftTask(batch.varlen, x, state, mix and batch.read(mix, 1), y and batch.written(y, 1), update))


class _Batch:
    """The leading axes of an op's inputs, checked against its sequences."""

    def __init__(self, plan: Plan, x: Operand, channels: str, table: Maybe, marks: Maybe) -> None:
        self.plan, self.axes = plan, 1 if table else 2
        if len(x.shape) != self.axes + len(channels.split(",")):
            expected = f"(A, {channels}) with seqs" if table else f"(B, T, {channels}), or (A, {channels}) with seqs"
            raise checks.misshapen(plan, x, expected)
        if not (table and marks):
            self.varlen = VarlenBatch(x.shape[0], x.shape[0] * x.shape[1])
            return
        if (tokens := marks.shape[0]) != x.shape[0]:
            raise ShapeError(f"{plan.op}: the lengths of seqs sum to {tokens}, expected {x.name}'s {x.shape[0]} rows")
        self.varlen = VarlenBatch(table.shape[0], tokens, table, marks)
        plan.moves(table, 0)
        plan.moves(marks, 0)

    def check_state(self, state: Operand, entry: Shape, written: bool) -> None:
        plan = self.plan
        checks.has_dtype(plan, state, (plan.arithmetic,))
        if state.shape[1:] != entry:
            raise checks.misshapen(plan, state, f"(slots, {', '.join(map(str, entry))})")
        if not self.varlen.table and state.shape[0] < self.varlen.count:
            raise ShapeError(
                f"{plan.op}: slot {self.varlen.count - 1} is out of range for state of shape {state.shape}"
            )
        if written:
            plan.check_updated(state)
        plan.moves(state, self.varlen.count * (1 + written))

    def read(self, operand: Operand, first: int = 0) -> Operand:
        """`operand` with the axes of the tokens, from `first`, as one, and a contiguous last axis."""
        return self._by_token(operand, first) or self.read(self.plan.contiguous_input(operand), first)

    def written(self, operand: Operand, first: int = 0) -> Operand:
        return self._by_token(operand, first) or self.written(self.plan.contiguous_output(operand), first)

    def _by_token(self, operand: Operand, first: int) -> Maybe:
        tokens = operand.flattened(first, first + self.axes)
        return tokens and tokens.contiguous_rows()
