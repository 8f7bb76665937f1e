"""The planners of `nkern.ops.recurrence`. A dense batch has no `table` and no `marks`."""

from nkern.core.strides import Shape
from nkern.errors import ShapeError
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.scan import LARGEST_HEAD, ShiftTask, TimeMixTask, VarlenBatch
from nkern.ir.task import MapTask
from nkern.ops import checks

Maybe = Operand | None


def shift(update: bool, plan: Plan, *, x: Operand, mix: Operand, state: Operand, table: Maybe, marks: Maybe) -> None:
    checks.floats(plan, x, mix)
    batch = _Batch(plan, x, "C", table, marks)
    if mix.shape != x.shape:
        checks.has_shape(plan, mix, x.shape[-1:], f"or the shape of x, {x.shape}")
    batch.check_state(state, x.shape[-1:], update)
    y = checks.result_like(plan, x, in_place=False)
    _shift(batch, x, state, mix.broadcast((1, *x.shape)), y.broadcast((1, *x.shape)), update)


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


def time_mix(version: int, plan: Plan, *, state: Operand, table: Maybe, marks: Maybe, **inputs: Operand) -> None:
    r = inputs["r"]
    checks.floats(plan, *inputs.values())
    batch = _Batch(plan, r, "C" if version == 4 else "H, N", table, marks)
    channels = r.shape[batch.axes :]
    if version > 4 and channels[1] > LARGEST_HEAD:
        raise ShapeError(f"{plan.op}: r has shape {r.shape}, expected heads of at most {LARGEST_HEAD}")
    for name, operand in inputs.items():
        constant = name == "first" or (name == "log_decay" and version < 6)
        checks.has_shape(plan, operand, channels if constant else r.shape, f"for r of shape {r.shape}")
        if name not in ("first", "log_decay"):
            checks.same_dtype(plan, r, operand)
    batch.check_state(state, (3, *channels) if version == 4 else (*channels, channels[1]), True)
    y = checks.result_like(plan, r, in_place=False)
    if y.size:
        by_token = {name: batch.read(operand.broadcast(r.shape)) for name, operand in inputs.items()}
        scan = TimeMixTask(
            6 if version == 5 else version, batch.varlen, by_token, batch.kept(state, True), batch.written(y)
        )
        plan.add(scan)


def _shift(batch: "_Batch", x: Operand, state: Operand, mix: Maybe, y: Maybe, update: bool) -> None:
    if x.size and (y is None or y.size):
        operands = batch.read(x), batch.kept(state, update), mix and batch.read(mix, 1), y and batch.written(y, 1)
        batch.plan.add(ShiftTask(batch.varlen, *operands, update))


class _Batch:
    """The leading axes of an op's inputs, checked against its sequences."""

    def __init__(self, plan: Plan, x: Operand, channels: str, table: Maybe, marks: Maybe) -> None:
        self.plan, self.axes = plan, 1 if table else 2
        if len(x.shape) != self.axes + len(channels.split(",")):
            expected = f"(A, {channels}) with seqs" if table else f"(B, T, {channels}), or (A, {channels}) with seqs"
            raise ShapeError(f"{plan.op}: {x.name} has shape {x.shape}, expected {expected}")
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
            expected = ", ".join(map(str, entry))
            raise ShapeError(f"{plan.op}: state has shape {state.shape}, expected (slots, {expected})")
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

    def kept(self, state: Operand, written: bool) -> Operand:
        """`state` with a contiguous last axis."""
        if found := state.contiguous_rows():
            return found
        if not written:
            return self.plan.contiguous_input(state)
        self.plan.copy(state, stand_in := self.plan.contiguous_output(state))
        return stand_in

    def _by_token(self, operand: Operand, first: int) -> Maybe:
        tokens = operand.flattened(first, first + self.axes)
        return tokens and tokens.contiguous_rows()
