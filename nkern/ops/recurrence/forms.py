"""The ops behind one public recurrence, and which of them a call takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nkern.arrays import adapters
from nkern.arrays.adapters import AnyArray
from nkern.dispatch.op import Op
from nkern.ir.schema import Gradients, Wanted, like
from nkern.ops import movement
from nkern.ops.recurrence.plan import keep
from nkern.ops.tables import tables_of
from nkern.sequences import Sequences

_TABLES = "table? marks?"


def declared(name: str, planner: Callable[..., None], arrays: str, **given: Any) -> Op:
    return Op(name, planner, f"{arrays} {_TABLES}", family="recurrence", **given)


def tables(op: Op, seqs: Sequences | None, arrays: tuple[Any, ...], state_axes: int = 2) -> tuple[Any, ...]:
    """The table and the marks of `seqs`, for arrays of which the last is the state."""
    return tables_of(seqs, op.name, arrays, "state", state_axes)


class Recurrence:
    """An op that updates its state in place, one that returns the new state, and the gradient of that one."""

    def __init__(
        self, name: str, planners: tuple[Callable[..., None], Callable[..., None]], inputs: str, state_axes: int, *,
        variant: str = "", has_d_state: bool = True,
    ) -> None:  # fmt: skip
        """`variant` is that of the op in place."""
        self.state_axes, self.has_d_state = state_axes, has_d_state
        (forward, backward), names = planners, inputs.split()
        self.in_place = declared(
            name, partial(forward, "updated"), f"{inputs} state!", variant=variant, shapes=like(names[0])
        )
        self.functional = declared(
            name, partial(forward, "returned"), f"{inputs} state", variant="return_state", results=2,
            shapes=like(names[0], "state"), vjp=self._vjp, saves=f"{inputs} state table marks",
        )  # fmt: skip
        self._keep = Op(
            name, keep, f"{inputs} new_state state!", family="recurrence", variant="keep", results=0,
            shapes=lambda **_: (),
        )  # fmt: skip
        self.bwd = declared(
            f"{name}_bwd", backward, f"grad {inputs} state{' grad_state?' * has_d_state}", results=len(names) + 1,
            shapes=like(*names, "state") if has_d_state else lambda **given: (*like(*names)(**given), None),
        )  # fmt: skip

    def forward(
        self, arrays: tuple[Any, ...], seqs: Sequences | None, return_state: bool, out: Any, usual: Op | None = None
    ) -> Any:
        """The state is the last of the arrays. `usual` is the op without `return_state`, if not the one in place."""
        op, state = usual or self.in_place, arrays[-1]
        if adapters.is_tracked(state):
            self._check_tracked_state(is_updated=bool(op.updated) and not return_state)
        packing = tables(op, seqs, arrays, self.state_axes)
        if return_state:
            y, new_state = self.functional.run((*arrays, *packing), (), out)
            return y, new_state if self.has_d_state else adapters.detached(new_state)
        if not op.updated and out is None and any(map(adapters.is_jax_tracer, arrays)):
            return self.functional.run((*arrays, *packing), (), None)[0]
        if out is not None or not adapters.is_tensor(state) or not any(map(adapters.is_tracked, arrays)):
            return op.run((*arrays, *packing), (), out)
        if op.updated and adapters.is_recomputing():
            raise RuntimeError(
                f"{op.name}: state would be updated in place a second time, by activation checkpointing; "
                "expected return_state=True"
            )
        # The backward pass needs the state as it is now, whatever this call or a later one writes there. Inductor would
        # drop a `clone` of it.
        before = state if adapters.is_tracked(state) else movement.copy(state)
        y, new_state = self.functional.run((*arrays[:-1], before, *packing), (), None)
        if op.updated:
            self._keep.run((*[x.detach() for x in (*arrays[:-1], new_state)], state), (), None)
        return y

    def backward(self, arrays: tuple[Any, ...], seqs: Sequences | None, grad_state: AnyArray, out: Any) -> Any:
        packing = tables(self.bwd, seqs, arrays, self.state_axes)
        return self.bwd.run((*arrays, *(grad_state,) * self.has_d_state, *packing), (), out)

    def _check_tracked_state(self, is_updated: bool) -> None:
        name = self.in_place.name
        if not self.has_d_state:
            raise RuntimeError(
                f"{name}: state requires grad, expected one that does not: it has no gradient, even with return_state"
            )
        if is_updated:
            raise RuntimeError(f"{name}: state requires grad and would be updated in place, expected return_state=True")

    def _vjp(self, wanted: Wanted, grad: Any, grad_state: Any, *saved: Any) -> Gradients:
        *arrays, table, marks = saved
        grad = arrays[0].new_zeros(arrays[0].shape) if grad is None else grad
        return *self.bwd.run((grad, *arrays, *(grad_state,) * self.has_d_state, table, marks), (), None), None, None
